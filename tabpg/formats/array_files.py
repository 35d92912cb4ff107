"""Reading NumPy's files without running their pickles or trusting the sizes that they declare."""

import math
import os
import stat
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tabpg.errors import ModelError, TabpgError, TooLargeError
from tabpg.files import FilePath, protect
from tabpg.limits import MAX_ARRAY_BYTES, require_memory

_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    OverflowError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npy(path: FilePath) -> NDArray[Any]:
    with _opened(path, ".npy") as file:
        return _read(file, os.fstat(file.fileno()).st_size, str(path))


def read_arrays(path: FilePath, only: Collection[str] | None = None) -> dict[str, NDArray[Any]]:
    """The arrays of an .npz file, or `only` those of them that are named."""
    with _opened(path, ".npz") as file, zipfile.ZipFile(file) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        members = {key: member for key, member in members.items() if only is None or key in only}
        _check_bytes(sum(member.file_size for member in members.values()), str(path))
        arrays = {}
        for key, member in members.items():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile("NumPy writes no other compression.")
            with archive.open(member) as stream:
                arrays[key] = _read(stream, member.file_size, f"{path}, array {key!r}")
        return arrays


@contextmanager
def _opened(path: FilePath, kind: str) -> Iterator[IO[bytes]]:
    protect(path)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ModelError(f"{path} is not a file. Give the path of an {kind} file.")
        # NumPy warns as it retries a header that it can't parse.
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            yield file
    except TabpgError:
        raise
    except OSError as cause:
        raise ModelError(f"Cannot read {path}: {cause.strerror}. Check the path.") from None
    except _DAMAGE:
        raise ModelError(f"{path} is damaged, or is no {kind} file. Save it again.") from None


def _read(stream: IO[bytes], size: int, place: str) -> NDArray[Any]:
    first = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    if dtype.kind not in "biufU":
        held = "pickled objects, which could run code" if dtype.hasobject else f"the type {dtype}"
        raise ModelError(f"{place} holds {held}. Save plain arrays of real numbers.")
    declared = math.prod(shape) * max(dtype.itemsize, 1)
    _check_bytes(declared, place)
    if declared > size:
        raise EOFError
    stream.seek(0)
    return np.asarray(npy.read_array(stream, allow_pickle=False))


def _check_bytes(count: int, place: str) -> None:
    if count > MAX_ARRAY_BYTES:
        raise TooLargeError(
            f"{place} holds {count:,} bytes, over the limit of {MAX_ARRAY_BYTES:,}. Use smaller "
            "arrays."
        )
    require_memory(count, place, "Use smaller arrays.")
