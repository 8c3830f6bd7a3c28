"""A stream that owns its processes."""

import importlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any, Literal

import torch

from pipeline.data.checks import one_of
from pipeline.data.spec import Spec
from pipeline.launch import sources
from pipeline.launch.local import LocalProcesses
from pipeline.launch.orders import Event, Orders, Post
from pipeline.launch.parcel import Parcel
from pipeline.stream import episodes
from pipeline.stream.crew import Crew
from pipeline.stream.stream import Stream
from pipeline.wire import segments
from pipeline.wire.sockets import check_free, ipc_path

log = logging.getLogger("pipeline")


class Pipeline(Stream):
    """Starts a collector, workers and enrichers, and streams their experience.

    Args:
        env: A `Spec`, or its first argument. `policy` and the `options` are `Spec`'s too.
        launcher: "local" runs everything here. "ray" puts workers and enrichers on a Ray cluster.
        endpoint: Where the collector listens. By default, a private socket file or, for Ray,
            a free tcp port. Beside a tcp port, it keeps a socket file for this machine's use.
        insecure: Turns off authentication and encryption on tcp.
        resources: What each Ray actor asks for, as for Ray's `.options()`. By default one CPU and,
            if `policy_device` is a GPU, one of those.
    """

    def __init__(
        self,
        env: Any,
        policy: Any = None,
        *,
        launcher: Literal["local", "ray"] = "local",
        endpoint: str | None = None,
        insecure: bool = False,
        resources: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if sources.importing:
            raise RuntimeError(
                f"Workers import {sources.importing[-1]}, which starts a Pipeline whenever it is "
                "imported. Move that into a function, or run the file as a script."
            )
        one_of("launcher", launcher, "local", "ray")
        known = [field.name for field in fields(Spec)]
        if unknown := sorted(options.keys() - set(known)):
            raise TypeError(f"There is no option {unknown[0]!r}. There are: {', '.join(known)}.")
        if policy is not None:
            options["policy"] = policy
        spec = replace(env, **options) if isinstance(env, Spec) else Spec(env, **options)
        if resources is not None and launcher != "ray":
            raise ValueError('resources is for launcher="ray".')
        _check_env_id(spec.env)
        _check_device(spec.policy_device)
        parcel = Parcel.seal(spec)
        if launcher == "ray":
            from pipeline.launch import ray

            endpoint = endpoint or ray.free_endpoint()
        if endpoint is not None:
            check_free(endpoint, insecure)  # or we would take over someone else's collector
        posts = [Post("worker", i) for i in range(spec.workers)]
        posts += [Post("enricher", i) for i in range(parcel.terms["enrichers"])]

        crew, local, directory = _LaunchedCrew(spec, launcher == "local"), endpoint, None
        with ExitStack() as on_failure:
            on_failure.callback(crew.close)
            if local is None or not ipc_path(local):
                directory = _private_directory()
                crew.closing.callback(shutil.rmtree, directory, ignore_errors=True)
                local = f"ipc://{directory}/collector"
            super().__init__(spec, local, crew, insecure)
            on_failure.callback(self.close)
            self.endpoint = endpoint or local

            here = dict.fromkeys([Post("collector"), *(posts if launcher == "local" else ())], 0)
            # An enricher on another machine could not read the memory that near workers share.
            host = None if parcel.terms["enrichers"] else segments.host()
            orders = Orders(parcel, self.endpoint, local, host, insecure, here, directory)
            crew.closing.callback(LocalProcesses(orders, crew.on_event).close)
            if launcher == "ray":
                orders = replace(orders, posts=dict.fromkeys(posts, 0), directory=None)
                wanted = {"num_gpus": int(spec.policy_device != "cpu"), **(resources or {})}
                crew.closing.callback(ray.RayProcesses(orders, wanted, crew.on_event).close)
            episodes.load_kernel()  # while the processes start, and not after
            on_failure.pop_all()


class _LaunchedCrew(Crew):
    """Hears of faults from the supervisors, on their threads, and waits for every worker."""

    standing = False

    def __init__(self, spec: Spec, local: bool) -> None:
        super().__init__(spec)
        self._local = local
        #: The (slot, pid) pairs that supervisors have reported.
        self._reported: set[tuple[int, int | None]] = set()
        self.closing = ExitStack()

    def on_event(self, event: Event) -> None:
        slot = event.post.number if event.post.role == "worker" else None
        if event.kind == "failed":
            self.failures[slot] = event.reason
            return
        if slot is not None:
            self._reported.add((slot, event.pid))
            self.pids[slot] = event.pid
        if event.kind == "restarted":
            self.restarts += 1
            log.warning("Restarting, because %s", event.reason)

    def excused(self) -> list[int]:
        return []

    def check_vacancies(self, awaited: Iterable[int]) -> None:
        """A local worker is replaced at once, so one that seems absent is too busy to rejoin."""
        if not self._local:
            super().check_vacancies(awaited)

    def close(self) -> None:
        self.closing.close()

    def _on_presence(self, slot: int, pid: int) -> None:
        """Either the roster or the supervisor may be the first to name a worker."""
        if (slot, pid) not in self._reported:
            self.pids[slot] = pid

    def _on_departure(self, who: str) -> None:
        log.debug("%s has left the run.", who)


def _private_directory() -> str:
    """Mode 0700, and short enough for a socket's path."""
    base = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="pipeline-", dir=base if len(os.fsencode(base)) < 70 else "/tmp")


def _check_env_id(env: object) -> None:
    import gymnasium as gym
    from gymnasium.envs.registration import find_highest_version, parse_env_id

    if not isinstance(env, str):
        return
    module, _, name = env.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
        namespace, bare, version = parse_env_id(name)
        if version is not None or find_highest_version(namespace, bare) is None:
            gym.spec(name)
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"Unknown environment {env!r}. {error}") from None


def _check_device(device: str) -> None:
    try:
        torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"policy_device cannot be {device!r}. {error}") from None
