"""Writes that a kill or a full disk cannot leave half done, on a disk or in a bucket."""

import contextlib
import json
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

PARTIAL = ".partial"


@contextlib.contextmanager
def atomic(path: epath.Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes `path`'s place only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise OSError(f"Could not write {path} ({error.strerror or error}); earlier files are intact.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: epath.Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_json(path: epath.Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
