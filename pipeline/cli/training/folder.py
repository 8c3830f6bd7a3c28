"""A run's folder: its settings, checkpoints and results. docs/training.md lists the files."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch

import pipeline as pl
from pipeline.learners.common import Learner, Settings
from pipeline.replay.drafts import replacing

VERSION = 1
_OURS = ("run.json", "policy.pt", "checkpoint.pt", "result.json", "metrics.csv", "curve.png")


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # an environment may change the working directory

    @classmethod
    def fresh(cls, path: Path | None, env_id: str, algo: str) -> "Folder":
        """`path` if it holds no run or, by default, the first unused folder under runs/."""
        if path is None:
            stem = re.sub(r"[^\w.-]", "_", f"{env_id}-{algo}")
            path = next(p for n in count(1) if not (p := Path("runs", f"{stem}-{n}")).exists())
        if taken := [name for name in _OURS if (path / name).exists()]:
            raise ValueError(
                f"{path} already holds {taken[0]}. "
                "Continue that run with --resume, or choose another --out."
            )
        return cls(path)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps a second trainer out."""
        self.path.mkdir(parents=True, exist_ok=True)
        fd = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"Another run is writing to {self.path}.") from None
            yield
        finally:
            os.close(fd)

    def describe(self, env_id: str, algo: str, settings: Settings) -> None:
        run = {"version": VERSION, "env": env_id, "algo": algo, "settings": asdict(settings)}
        self.write_json("run.json", run)

    def description(self) -> tuple[str, str, dict[str, Any]]:
        path = self.path / "run.json"
        try:
            run = json.loads(path.read_bytes())
            if run["version"] != VERSION:
                raise ValueError(
                    f"it has version {run['version']}, and this release reads {VERSION}"
                )
            return run["env"], run["algo"], run["settings"]
        except FileNotFoundError:
            raise ValueError(f"{self.path} holds no run: there is no run.json.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} cannot be read: {error}") from None

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        with replacing(self.path / name) as file:
            file.write(json.dumps(value, indent=2).encode() + b"\n")

    def save(self, learner: Learner, progress: Progress) -> None:
        """The checkpoint names its replay file, so the pair changes in one step."""
        replay = f"replay-{progress.steps}.zip" if learner.buffer is not None else None
        if learner.buffer is not None and replay:
            learner.buffer.save(self.path / replay)
        states = {name: part.state_dict() for name, part in learner.stateful().items()}
        (self.path / "result.json").unlink(missing_ok=True)  # an extended run's is out of date
        with replacing(self.path / "checkpoint.pt") as file:
            torch.save({"progress": asdict(progress), "replay": replay, "states": states}, file)
        with replacing(self.path / "policy.pt") as file:
            torch.save({name: tensor.cpu() for name, tensor in states["policy"].items()}, file)
        for old in self.path.glob("replay-*.zip"):
            if old.name != replay and re.fullmatch(r"replay-\d+\.zip", old.name):
                old.unlink()

    def restore(self, learner: Learner) -> Progress:
        """A run that ended before its first checkpoint starts again."""
        if not (self.path / "checkpoint.pt").exists():
            return Progress()
        checkpoint = self.load("checkpoint.pt")
        for name, part in learner.stateful().items():
            part.load_state_dict(checkpoint["states"][name])
        if learner.buffer is not None:
            learner.buffer = pl.ReplayBuffer.load(
                self.path / checkpoint["replay"], learner.buffer.device
            )
        return Progress(**checkpoint["progress"])

    def load(self, name: str) -> Any:
        with open(self.path / name, "rb") as file:
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # torch raises a different kind for each kind of damage
                raise ValueError(f"{file.name} is damaged, or is not ours.") from error
