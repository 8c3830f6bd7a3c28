"""The CURVE keys of a tcp endpoint, all derived from one shared secret."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
import zmq
from zmq.utils import z85

_MIN_LENGTH = 32


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


def key_file() -> Path:
    return platformdirs.user_config_path("pipeline") / "key"


def shared_secret() -> str:
    """`PIPELINE_KEY`, or else the contents of a private file that is made on first use."""
    source, secret = "PIPELINE_KEY", os.environ.get("PIPELINE_KEY")
    if secret is None:
        path = key_file()
        if not path.exists():
            _create(path)
        if path.stat().st_mode & 0o077:
            raise PermissionError(f"Others can read the key in {path}. Run: chmod 600 {path}")
        source, secret = str(path), path.read_text("utf-8-sig")
    secret = secret.strip()
    if len(secret) < _MIN_LENGTH:
        raise ValueError(
            f"{source} has {len(secret)} characters, but a key needs {_MIN_LENGTH} or more. "
            "Make one with: openssl rand -hex 32"
        )
    return secret


def key_pair(secret: str, side: str) -> KeyPair:
    """The keys of the "server" or of every "client"."""
    private = z85.encode(hashlib.sha256(f"pipeline {side} {secret}".encode()).digest())
    return KeyPair(zmq.curve_public(private), private)


def _create(path: Path) -> None:
    """Processes that start together all end up with the first one's key, whole."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        with suppress(FileExistsError):
            os.link(draft.name, path)
