"""Checking the zip archives that `torch.save` writes, whose checksums `torch.load` never reads."""

import zipfile
from typing import BinaryIO

_FOLDER_FLAG = 0x10


def verify(file: BinaryIO) -> None:
    """Raise BadZipFile unless all of the file is as it was written, and then rewind it."""
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.external_attr & _FOLDER_FLAG:  # torch would leave its tensor unfilled
                    raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
            if name := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum for {name}")
    except MemoryError:
        raise
    except Exception as error:  # damaged bytes can make the reader raise anything
        raise zipfile.BadZipFile(str(error) or repr(error)) from error
    file.seek(0)
