"""Writing files, so that a failure leaves the old one whole."""

import csv
import io
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tabpg.errors import TabpgError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only once it is complete and on disk."""
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as cause:
        raise TabpgError(
            f"Cannot write {path}: {cause.strerror or cause}. Choose another place."
        ) from cause
    finally:
        if draft.exists():
            draft.unlink()


def write_csv(path: str | os.PathLike[str], records: Sequence[Mapping[str, Any]]) -> None:
    """A row per record. Text that a spreadsheet would run gets a leading apostrophe."""
    text = io.StringIO()
    columns = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.writer(text)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(record.get(key)) for key in columns] for record in records)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))


def _inert(value: Any) -> Any:
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
