"""What `auto` makes of the data."""

import numpy as np

from puffer_ext.codec.compressors.stages import Stage

MOST_OVERHEAD = 1.05
STAGE = Stage("zstd", 3)
# Narrower rows gain too little from zstd to pay for a call into it.
STAGED_WIDTH = 1024


def wants_stage(rows: np.ndarray, delta_size: float) -> bool:
    """Whether to add zstd, given some (count, width) rows and the mean size of a delta record.

    It is far slower than the temporal stage, so it is used only where time helps little and
    compressing each row alone would do about as well or better.
    """
    width = rows.shape[1]
    if width < STAGED_WIDTH or delta_size < width / 8:
        return False
    alone = np.mean([len(STAGE.seal(np.ascontiguousarray(row).data)) for row in rows])
    return bool(alone < min(1.25 * delta_size, 0.8 * width))


def record_limit(width: int, staged: bool) -> int:
    """The largest delta record worth keeping: compressors do better on rows than on busy deltas."""
    return max(width // 3, 64) if staged else width
