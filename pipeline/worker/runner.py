"""The rollout loop: observe, act, step."""

from time import perf_counter

import numpy as np

from pipeline.data.part import CUT, VALID, Part
from pipeline.data.schema import DTYPE_NAMES, Columns
from pipeline.data.tensors import aligned_copy
from pipeline.policy.actor import Actor
from pipeline.policy.randomness import Use, seed_globals, seeds
from pipeline.policy.versions import LoadedPolicy, Settings
from pipeline.wire.messages import Layout
from pipeline.worker.envs.base import Envs
from pipeline.worker.tape import OUTCOMES, Tape


class Runner:
    """One unbroken stretch of experience, from a seeded reset onwards."""

    def __init__(
        self,
        envs: Envs,
        loaded: LoadedPolicy,
        frame_stack: int | None,
        seed: int,
        use: Use,
        key: tuple[int, ...],
    ) -> None:
        own, sampling, *env_seeds = seeds(seed, use, *key, n=2 + envs.width)
        seed_globals(own, loaded.device)
        self._envs, self._loaded, self._frame_stack = envs, loaded, frame_stack
        self._obs = envs.reset(env_seeds)
        self._actor = Actor(loaded, envs.action_space, envs.width, sampling)
        self._stacks = {
            path: np.repeat(frame[:, None], frame_stack, axis=1)
            for path, frame in self._obs.items()
            if frame_stack
        }
        self._schema = envs.obs_schema | OUTCOMES
        self.seconds = {"environment": 0.0, "policy": 0.0}

    def layout(self, steps: int) -> Layout:
        """The storage for a tape. It includes the policy's columns once they are known."""
        width, frames = self._envs.width, steps + (self._frame_stack or 1)
        return tuple(
            (path, DTYPE_NAMES[dtype], (frames if path[0] == "obs" else steps, width, *shape))
            for path, (dtype, shape) in self._schema.items()
        )

    def begin(self, storage: Columns) -> Tape:
        tape = Tape(storage, self._frame_stack)
        for path, stack in self._stacks.items():
            storage[path][: tape.history] = stack[:, :-1].swapaxes(0, 1)
        self._record(tape, 0)
        self.seconds = dict.fromkeys(self.seconds, 0.0)
        return tape

    def step(self, tape: Tape, t: int) -> None:
        started = perf_counter()
        if self._stacks:
            self._obs = {path: aligned_copy(stack) for path, stack in self._stacks.items()}
        # It is already on the tape, so the policy may keep or change it.
        actions, extras = self._actor.act(self._obs)
        self._obs.clear()  # lets the next observations reuse memory that is still in cache
        tape.write(t, actions)
        if extras:
            tape.write(t, extras)
        acted = perf_counter()

        self._obs = self._envs.step(actions, tape, t)
        self._record(tape, t + 1)
        if self._stacks:
            self._push(fresh=tape.columns[CUT][t] | ~tape.columns[VALID][t])
        if self._actor.recurrent:
            self._actor.forget(tape.done(t) | ~tape.columns[VALID][t])
        self.seconds["policy"] += acted - started
        self.seconds["environment"] += perf_counter() - acted

    def finish(self, tape: Tape, steps: int, worker: int) -> Part:
        part = tape.part(steps, worker)
        self._envs.check_actions(part.columns)
        self._schema = self._schema | part.schema
        return part

    def ignored(self, settings: Settings) -> tuple[str, ...]:
        """The settings that neither the policy nor an environment has taken."""
        return tuple(settings.keys() - self._loaded.configured - self._envs.configured)

    def _record(self, tape: Tape, t: int) -> None:
        for path, frame in self._obs.items():
            tape.frames[path][tape.history + t] = frame

    def _push(self, fresh: np.ndarray) -> None:
        for path, stack in self._stacks.items():
            frame = self._obs[path][:, None]
            stack = self._stacks[path] = np.concatenate([stack[:, 1:], frame], axis=1)
            stack[fresh] = frame[fresh]
