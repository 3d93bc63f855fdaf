"""How tests/fixtures/files was made: `python -m tests.files.make_fixtures`, under NumPy 1.26.

Those files stand for users' files, so they are frozen. A new format version adds a folder.
"""

import pickle
from pathlib import Path

from puffer_ext.files.container import VERSION
from tests.files.support import KINDS, make, record_counter

FIXTURES = Path(__file__).parents[1] / "fixtures" / "files"
STEPS = 53
METHODS = dict(zip(KINDS, ["delta", "zstd1", "lz4-frame", "gzip1", "rle", "auto"], strict=True))


def main():
    folder = FIXTURES / f"v{VERSION}"
    folder.mkdir(parents=True)
    for kind, method in METHODS.items():
        make(kind, STEPS, compression_method=method).save(folder / f"{kind}.safetensors")
    (folder / "her.pkl").write_bytes(pickle.dumps(make("her", STEPS), protocol=5))
    for rank, method in enumerate(["delta", "none"]):
        record_counter(folder / "recording", 20, rank=rank, method=method)


if __name__ == "__main__":
    main()
