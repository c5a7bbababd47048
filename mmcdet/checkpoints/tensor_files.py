"""Reading a PyTorch file as data: it runs no code, and damage does not go unnoticed."""

import functools
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import torch

from mmcdet.utils.errors import UserError

# What the unpickler and the zip readers make of bytes that are not what they expect.
PARSING_ERRORS = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, struct.error, RuntimeError, OSError, EOFError),
    *(LookupError, ValueError, TypeError, AttributeError, AssertionError),
)


def read_tensors(path: str | Path) -> Any:
    """Any PyTorch file that holds only data."""
    if not Path(path).is_file():
        raise UserError(f"{path}: no such checkpoint. Check the path.")
    stat = Path(path).stat()
    try:
        if is_zip := zipfile.is_zipfile(path):
            _verify(path, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
        return torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except PARSING_ERRORS as error:
        if "Unsupported global" in str(error):
            raise UserError(f"{path} holds code, not only weights, and is refused.") from error
        if "before PyTorch 1.6" in str(error) and _is_pickle(path):
            raise UserError(
                f"{path} has PyTorch's format from before 1.6, which cannot be read safely. "
                "If you trust it, load it and save it again with torch.save."
            ) from error
        raise UserError(f"{path} is cut off, or is not a checkpoint. Copy it again.") from error


def _is_pickle(path: str | Path) -> bool:
    with Path(path).open("rb") as file:
        return file.read(1) == pickle.PROTO


@functools.lru_cache(maxsize=16)
def _verify(path: str | Path, size: int, version: tuple[int, ...]) -> None:
    """PyTorch writes checksums, but never reads them. A run opens one `version` several times."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        is_packed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
        if is_packed or sum(member.file_size for member in members) > size:
            raise UserError(f"{path} is a compressed archive. Give the file that PyTorch saved.")
        if archive.testzip() is not None:
            raise UserError(f"{path} is damaged: it does not match its checksums. Copy it again.")
