"""What a writer counts about its data, for the one who chooses the encoding."""

import numpy as np

# An observation that differs from the one before slides, if it keeps some frames, or breaks.
SLIDES, BREAKS, OBSERVATIONS, NEW_FRAMES, RECORDS, RECORD_BYTES = range(6)


def new_tally() -> np.ndarray:
    return np.zeros(RECORD_BYTES + 1, np.int64)
