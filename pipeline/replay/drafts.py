"""Replacing a file all at once."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import psutil


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A draft that takes `path`'s place once it is on disk. Removes killed writers' drafts."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.draft"):
        pid = draft.suffixes[-2][1:]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            draft.unlink(missing_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
