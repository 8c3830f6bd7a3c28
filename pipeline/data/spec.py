"""The frozen description of a run."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pipeline.data.checks import one_of, positive, whole
from pipeline.data.schema import as_array, check_names

MAX_WORKERS = 4096
MAX_FRAME_STACK = 1024
MAX_SEED = 2**63 - 1


@dataclass(frozen=True)
class Spec:
    """Everything that the processes of a run must agree on.

    Args:
        env: A Gymnasium id, or a callable that returns an `Env`, a `VectorEnv` or a PettingZoo
            `ParallelEnv`. One vector env fills a worker.
        policy: An `nn.Module` or any callable from a batch of observations to `action` or
            `(action, extras)`. None samples the action space.
        workers: Processes that step environments.
        envs_per_worker: Environments in each worker.
        horizon: Steps in a chunk.
        prefetch: Chunks that each worker may run ahead. With 0, `rollouts()` is on-policy.
        order: "strict" takes workers in turn and is repeatable. "arrival" takes whichever is ready.
        enrich: A callable `(chunk, policy) -> {name: [T, E, ...] array}`, or a list of them.
        enrichers: Processes that run `enrich`. With 0, each worker runs it.
        info: `{key: default}`. These entries of each step's `info` become columns.
        frame_stack: Observations become stacks of this many frames, each sent and stored once.
        total_steps: The stream ends with the round that reaches this many transitions.
        seed: The root of every random stream in the run.
        max_restarts: How often each process is restarted before the stream ends in an error.
        on_error: Whether an exception in user code ends the stream or restarts its worker.
        step_timeout: Seconds allowed for one call to an environment. None allows any time.
        vacancy_timeout: Seconds to wait for a lost worker to be replaced, on Ray or with `connect`.
        policy_device: Where workers and enrichers run the policy.
    """

    env: str | Callable[[], Any]
    policy: Any = None
    _: KW_ONLY
    workers: int = 2
    envs_per_worker: int = 8
    horizon: int = 64
    prefetch: int = 1
    order: Literal["strict", "arrival"] = "strict"
    enrich: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None
    enrichers: int = 0
    info: Mapping[str, Any] | None = None
    frame_stack: int | None = None
    total_steps: int | None = None
    seed: int = 0
    max_restarts: int = 3
    on_error: Literal["raise", "restart"] = "raise"
    step_timeout: float | None = 300.0
    vacancy_timeout: float = 60.0
    policy_device: str = "cpu"

    def __post_init__(self) -> None:
        if not (isinstance(self.env, str) or callable(self.env)):
            raise TypeError(
                f"env must be a Gymnasium id or a callable that builds an environment, not "
                f"{self.env!r}. Every worker builds its own: pass `lambda: MyEnv(...)`."
            )
        if isinstance(self.policy, type):
            raise TypeError(f"policy must be an instance: pass {self.policy.__name__}(...).")
        if not (self.policy is None or callable(self.policy)):
            raise TypeError(f"policy must be a module, a function or None, not {self.policy!r}.")
        for enrich in self.enrichments:
            if isinstance(enrich, type) or not callable(enrich):
                raise TypeError(f"enrich takes callables such as pl.GAE(), not {enrich!r}.")
        if self.info is not None and not isinstance(self.info, Mapping):
            raise TypeError(f"info must be a dict of {{key: default}}, not {self.info!r}.")
        for key, default in (self.info or {}).items():
            if not isinstance(key, str):
                raise TypeError(f"The keys of info must be strings, not {key!r}.")
            as_array(default, ("info", key))
        check_names(self.info or (), "info")
        one_of("order", self.order, "strict", "arrival")
        one_of("on_error", self.on_error, "raise", "restart")

        plain: dict[str, Any] = {
            "policy": local(self.policy),
            "workers": whole("workers", self.workers, 1, MAX_WORKERS),
            "seed": whole("seed", self.seed, 0, MAX_SEED),
            "vacancy_timeout": positive("vacancy_timeout", self.vacancy_timeout),
            "policy_device": str(self.policy_device),
        }
        for name in ("envs_per_worker", "horizon"):
            plain[name] = whole(name, getattr(self, name), 1)
        for name in ("prefetch", "enrichers", "max_restarts"):
            plain[name] = whole(name, getattr(self, name), 0)
        for name, most in (("frame_stack", MAX_FRAME_STACK), ("total_steps", math.inf)):
            if getattr(self, name) is not None:
                plain[name] = whole(name, getattr(self, name), 1, most)
        if self.step_timeout is not None:
            plain["step_timeout"] = positive("step_timeout", self.step_timeout)
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @property
    def enrichments(self) -> list[Callable[..., Any]]:
        """`enrich` as a list."""
        if self.enrich is None:
            return []
        return list(self.enrich) if isinstance(self.enrich, Sequence) else [self.enrich]

    def terms(self) -> dict[str, Any]:
        """The settings that shape the data, as plain values for the handshake to compare."""
        shared = ("workers", "envs_per_worker", "horizon", "prefetch", "order", "frame_stack")
        terms = {name: getattr(self, name) for name in (*shared, "seed")}
        terms["env"] = self.env if isinstance(self.env, str) else _name(self.env)
        terms["policy"] = None if self.policy is None else _name(self.policy)
        terms["enrich"] = [_name(enrich) for enrich in self.enrichments]
        terms["enrichers"] = self.enrichers if self.enrichments else 0
        terms["info"] = sorted(self.info or ())
        weights = describe_weights(owner(self.policy))
        return terms | weights | {"tensors in the policy": len(weights)}


def owner(policy: Any) -> Any:
    """For a method such as `agent.act`, the object with the weights, `value` and the rest."""
    return policy.__self__ if inspect.ismethod(policy) else policy


def local(policy: Any) -> Any:
    """The module inside a `DistributedDataParallel`, which cannot leave its process."""
    return policy.module if is_distributed(policy) else policy


def is_distributed(x: Any) -> bool:
    """By name, as the collector does not import torch."""
    return any(kind.__name__ == "DistributedDataParallel" for kind in type(x).__mro__)


def state_of(policy: Any) -> dict[str, Any]:
    return policy.state_dict() if hasattr(policy, "state_dict") else {}


def describe_weights(policy: Any) -> dict[str, str]:
    """The dtype and shape of each tensor in a policy's `state_dict`, if it has one."""
    described = {}
    for name, tensor in state_of(policy).items():
        if not hasattr(tensor, "detach"):
            raise TypeError(
                f"The policy's state_dict has {name!r}, which is not a tensor. "
                "Make it a buffer, or send it as a setting: publish(policy, name=value)."
            )
        described[f"policy.{name}"] = f"{tensor.dtype}{list(tensor.shape)}".removeprefix("torch.")
    return described


def _name(code: Any) -> str:
    """A name for a piece of user code that is the same in every process."""
    if type(code).__module__.startswith("pipeline.policy"):
        return repr(code)
    return str(getattr(code, "__name__", type(code).__name__))
