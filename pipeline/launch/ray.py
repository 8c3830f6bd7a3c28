"""Workers and enrichers as Ray actors. Ray only places them: data still flows over ZeroMQ."""

import os
import queue
import socket
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.launch.local import LocalProcesses
from pipeline.launch.orders import GRACE, Event, Orders, Post, Report
from pipeline.wire.keys import shared_secret

try:
    import ray
except ModuleNotFoundError:
    raise ImportError('launcher="ray" needs the "ray" extra: pip install ".[ray]"') from None


def free_endpoint() -> str:
    """A tcp port of this node, at the address by which the cluster knows it."""
    _join_cluster()
    address = ray.util.get_node_ip_address()
    with socket.create_server((address, 0)) as probe:
        return f"tcp://{address}:{probe.getsockname()[1]}"


def _join_cluster() -> None:
    if not ray.is_initialized():
        ray.init(address="auto")  # fails if there is none; starting one is for the user to decide


class _Actor:
    """Runs a supervisor with one post, so that hangs and crashes are handled as at home."""

    def __init__(self, orders: Orders, secret: str | None, gpu: bool) -> None:
        if secret:
            os.environ["PIPELINE_KEY"] = secret
        if not gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves other actors' GPUs visible
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._processes = LocalProcesses(orders, self._events.put)

    def next_event(self) -> Event | None:
        return self._events.get()

    def close(self) -> None:
        self._processes.close()
        self._events.put(None)


class RayProcesses:
    """Carries out `orders` with an actor for each post, and replaces actors whose node is lost."""

    def __init__(self, orders: Orders, options: Mapping[str, Any], report: Report) -> None:
        _join_cluster()
        self._orders, self._report = orders, report
        self._secret = None if orders.insecure else shared_secret()
        self._options = {"num_cpus": 1, **options, "max_concurrency": 2}
        self._actors: dict[Post, Any] = {}
        self._listening: dict[Any, Post] = {}
        self._closed = threading.Event()
        for post in orders.posts:
            self._start(post)
        self._thread = threading.Thread(target=self._listen, name="pipeline-ray", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        if ray.is_initialized():
            closing = [actor.close.remote() for actor in self._actors.values()]
            ray.wait(closing, num_returns=len(closing), timeout=GRACE + 1)
            for actor in self._actors.values():
                ray.kill(actor)

    def _start(self, post: Post) -> None:
        orders = replace(self._orders, posts={post: self._orders.posts[post]})
        remote: Any = ray.remote(_Actor)
        gpu = bool(self._options.get("num_gpus"))
        self._actors[post] = remote.options(**self._options).remote(orders, self._secret, gpu)
        self._expect(post)

    def _expect(self, post: Post) -> None:
        self._listening[self._actors[post].next_event.remote()] = post

    def _listen(self) -> None:
        while self._listening and not self._closed.is_set() and ray.is_initialized():
            for ready in ray.wait(list(self._listening), timeout=0.2)[0]:
                post, resume = self._listening.pop(ready), self._expect
                try:
                    event = ray.get(ready)
                except ray.exceptions.RayError as error:
                    ray.kill(self._actors[post])
                    reason = f"{post} was lost with its Ray actor: {error}"
                    event = self._orders.on_loss(post, self._orders.posts[post], reason)
                    resume = self._start
                self._orders = self._orders.after(event)
                if event.kind != "failed":
                    resume(post)
                self._report(event)
