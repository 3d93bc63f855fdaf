"""`write FOLDER` stores one of everything, and `read FOLDER` checks it in another environment."""

import pickle
import sys
from pathlib import Path

from puffer_ext.files import Recording
from tests.files import support

KINDS = "plain", "one-array", "dict", "her"
METHODS = "auto", "delta", "zstd1", "lz4-frame", "lz4-block/1", "igzip1", "rle"
STEPS = 103

action, folder = sys.argv[1], Path(sys.argv[2])
for kind in KINDS:
    for number, method in enumerate(METHODS):
        path = folder / f"{kind}-{number}"
        made = support.make(kind, STEPS, compression_method=method)
        if action == "write":
            made.save(path)
            path.with_suffix(".pkl").write_bytes(pickle.dumps(made))
            continue
        unpickled = pickle.loads(path.with_suffix(".pkl").read_bytes())
        if kind == "her":
            unpickled.set_env(support.GoalRewards())
        support.assert_same(unpickled, made)
        support.assert_same(support.load(path), made)

if action == "write":
    support.record_counter(folder / "recording", 50)
else:
    support.assert_counter_rows(support.joined(Recording(folder / "recording").batches(64)))
