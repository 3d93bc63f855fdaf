"""A buffer's pickle is the bytes of its file, so it has the same version and checksums."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from puffer_ext.errors import DamagedDataError
from puffer_ext.files import checks, container
from puffer_ext.files.buffer import SavedBuffer
from sb3_bridge.persistence.snapshots import PICKLED_INFOS, fill, snapshot
from sb3_bridge.persistence.variants import arguments, compressed_class


def reduce(buffer: Any) -> tuple[Any, ...]:
    saved = snapshot(buffer, PICKLED_INFOS)
    contents = saved.contents()
    contents.meta["device"] = str(buffer.device)
    payload = io.BytesIO()
    container.write(payload, contents, "Pickling a replay buffer")
    # What a subclass or a user added to the buffer is pickled as on any other object.
    base = compressed_class(saved.variant)
    standard = vars(base(**arguments(base, saved, 1, 1, None), **saved.settings, device="cpu"))
    added = {name: value for name, value in buffer.__getstate__().items() if name not in standard}
    return restore, (type(buffer), payload.getvalue()), added or None


def restore(buffer_class: Any, payload: bytes) -> Any:
    """Unpickle a buffer. Saved pickles call this by module and name, so neither may change."""
    with checks.naming("The pickled replay buffer"):
        file = io.BytesIO(payload)
        device = checks.field(container.read_header(file).meta, "device", str)
        saved = SavedBuffer.read(file)
        base = compressed_class(saved.variant)
        # As with any pickle, a subclass's own constructor does not run.
        buffer = buffer_class.__new__(buffer_class)
        size = arguments(base, saved, saved.rows, saved.envs, None)
        base.__init__(buffer, **size, **saved.settings, device=device)
        fill(buffer, saved, PICKLED_INFOS)
    return buffer


@contextmanager
def reading_pickle(path: object) -> Iterator[None]:
    """Name `path` when it turns out damaged, which nothing that pickle calls is able to do."""
    try:
        yield
    except DamagedDataError as error:
        raise DamagedDataError(f"{path} is damaged: {error.__cause__ or error}") from error
    except (pickle.UnpicklingError, EOFError) as error:
        raise DamagedDataError(
            f"{path} is damaged: it is cut off, or is not a pickle ({error}). "
            "A file from buffer.save opens with CompressedReplayBuffer.load."
        ) from error
