"""The rollout loop: observe, act, step."""

from time import perf_counter

from pipeline.data.part import CUT, VALID, Part
from pipeline.data.schema import DTYPE_NAMES, Columns
from pipeline.policy.actor import RecurrentActor, actor_for
from pipeline.policy.randomness import Use, seeds
from pipeline.policy.versions import LoadedPolicy, Settings
from pipeline.wire.messages import Layout
from pipeline.worker.envs.base import Envs
from pipeline.worker.stacks import Stacks
from pipeline.worker.tape import OUTCOMES, Tape


class Runner:
    """Unbroken stretches of experience, each from a `reset` onwards."""

    def __init__(self, envs: Envs, loaded: LoadedPolicy, keep_extras: bool = True) -> None:
        self._envs, self._loaded, self._keep_extras = envs, loaded, keep_extras
        self._frame_stack = loaded.spec.frame_stack
        self._actor = actor_for(loaded, envs.action_space, envs.width)
        self._schema = envs.obs_schema | OUTCOMES
        self._layouts: dict[int, Layout] = {}
        #: Seconds spent on the latest tape.
        self.acting = self.stepping = 0.0

    def reset(self, seed: int, use: Use, key: tuple[int, ...]) -> None:
        own, sampling, *env_seeds = seeds(seed, use, *key, n=2 + self._envs.width)
        self._loaded.generators.seed_global(own)
        self._obs = self._envs.reset(env_seeds)
        self._actor.reset(sampling)
        self._stacks = Stacks(self._obs, self._frame_stack) if self._frame_stack else None

    def layout(self, steps: int) -> Layout:
        """The storage for a tape. It includes the policy's columns once they are known."""
        if steps not in self._layouts:
            frames, width = steps + (self._frame_stack or 1), self._envs.width
            self._layouts[steps] = tuple(
                (path, DTYPE_NAMES[dtype], (frames if path[0] == "obs" else steps, width, *shape))
                for path, (dtype, shape) in self._schema.items()
            )
        return self._layouts[steps]

    def begin(self, storage: Columns) -> Tape:
        tape = Tape(storage, self._frame_stack)
        if self._stacks:
            for path, stack in self._stacks.read().items():
                storage[path][: tape.history] = stack[:, :-1].swapaxes(0, 1)
        tape.observe(0, self._obs)
        self.acting = self.stepping = 0.0
        return tape

    def step(self, tape: Tape, t: int) -> None:
        started = perf_counter()
        if self._stacks:
            self._obs = self._stacks.read()
        # It is already on the tape, so the policy may keep or change it.
        actions, extras = self._actor.act(self._obs)
        self._obs.clear()  # lets the next observations reuse memory that is still in cache
        tape.write(t, actions | extras if extras and self._keep_extras else actions)
        acted = perf_counter()

        self._obs = self._envs.step(actions, tape, t)
        tape.observe(t + 1, self._obs)
        if self._stacks:
            self._stacks.push(self._obs)
            if not self._envs.unbroken:
                self._stacks.restart(tape.columns[CUT][t] | ~tape.columns[VALID][t])
        if not self._envs.unbroken and isinstance(self._actor, RecurrentActor):
            self._actor.forget(tape.done(t) | ~tape.columns[VALID][t])
        self.acting += acted - started
        self.stepping += perf_counter() - acted

    def retire(self, env: int) -> None:
        """Nobody will read this environment's further rows."""
        self._envs.retire(env, self._obs)

    def finish(self, tape: Tape, steps: int, worker: int) -> Part:
        part = tape.part(steps, worker)
        self._envs.check_actions(part.columns)
        if self._envs.infos:
            self._envs.infos.check_spelling(part)
        if len(self._schema) < len(tape.frames) + len(tape.columns):  # the policy added some
            self._schema, self._layouts = self._schema | part.schema, {}
        return part

    def ignored(self, settings: Settings) -> tuple[str, ...]:
        """The settings that neither the policy nor an environment has taken."""
        return tuple(settings.keys() - self._loaded.configured - self._envs.configured)
