"""What an engine counts about the rows that it is given. Whoever reads a count resets it."""

import numpy as np

# For the chooser. An observation that differs from the one before slides, if it keeps some frames,
# or else breaks.
SLIDES, BREAKS, OBSERVATIONS, NEW_FRAMES, RECORDS, RECORD_BYTES = range(6)
# For the mover: slots that were given the observation that they had.
REPEATS = 6


def new_tally() -> np.ndarray:
    return np.zeros(REPEATS + 1, np.int64)
