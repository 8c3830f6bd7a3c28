"""The asyncio shell around the ledger: one socket, and nothing to decide."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import uvloop
import zmq
from zmq.auth.asyncio import AsyncioAuthenticator

from pipeline.collector.ledger import Ledger, Send
from pipeline.collector.members import Peer
from pipeline.data.errors import BadMessage
from pipeline.data.spec import Spec
from pipeline.wire import codec, sockets
from pipeline.wire.component import Component
from pipeline.wire.keys import key_pair, shared_secret
from pipeline.wire.messages import Hello, Ping, Refusal

log = logging.getLogger("pipeline")

_BURST = 256  # messages handled before other callbacks get a turn
_DECRYPTING_THREADS = 8  # each takes some of the connections, and about 1 GB/s
_FAREWELL_MS = 2_000
_COMPLAINT_SECONDS = 5.0


class Collector(Component):
    """Binds `endpoint`, issues tickets, and hands their answers to the learner in order.

    It binds any `more` endpoints too, such as a socket file for the peers on its own machine.
    """

    def __init__(self, spec: Spec, endpoint: str, *more: str, insecure: bool = False) -> None:
        super().__init__(spec, endpoint, insecure=insecure)
        for each in more:
            sockets.ipc_path(each)
        self._endpoints = endpoint, *more

    def run(self) -> None:
        """Serves one learner after another, until a stream reaches its `total_steps`."""
        serve(self.spec.terms(), self._endpoints, self.insecure)


def serve(terms: dict[str, Any], endpoints: Sequence[str], insecure: bool) -> None:
    uvloop.run(_serve(terms, endpoints, insecure))


async def _serve(terms: dict[str, Any], endpoints: Sequence[str], insecure: bool) -> None:
    with ExitStack() as cleanup:
        secure = any(sockets.secured(endpoint, insecure) for endpoint in endpoints)
        context = zmq.Context(_DECRYPTING_THREADS if secure else 1)
        cleanup.callback(context.destroy)
        sock = sockets.open_socket(context, zmq.ROUTER)
        if secure:
            authenticator = AsyncioAuthenticator(context)
            authenticator.configure_curve_callback("pipeline", _OnlyOurKey())
            authenticator.start()
            cleanup.callback(authenticator.stop)
        monitor = sock.get_monitor_socket(zmq.EVENT_DISCONNECTED | sockets.HANDSHAKE_FAILED)
        cleanup.callback(sock.disable_monitor)
        for endpoint in sorted(set(endpoints)):  # ipc before tcp
            sockets.bind(sock, endpoint, insecure)
            if path := sockets.ipc_path(endpoint):
                cleanup.callback(path.unlink, missing_ok=True)
        await _Server(Ledger(terms), sock, monitor).run()
        sock.linger = _FAREWELL_MS


class _OnlyOurKey:
    def __init__(self) -> None:
        self._public = key_pair(shared_secret(), "client").public

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public


class _Server:
    def __init__(self, ledger: Ledger, sock: zmq.Socket, monitor: zmq.Socket) -> None:
        self._ledger, self._socket, self._monitor = ledger, sock, monitor
        self._loop = asyncio.get_running_loop()
        self._done: asyncio.Future[None] = self._loop.create_future()
        self._told: deque[Peer] = deque(maxlen=1024)
        self._quiet_until = 0.0
        self._sweep_due = False

    async def run(self) -> None:
        self._loop.set_exception_handler(self._on_crash)
        readers = {self._socket.FD: self._drain, self._monitor.FD: self._on_events}
        for fd, reader in readers.items():
            self._loop.add_reader(fd, reader)
            reader()
        try:
            await self._done
        finally:
            self._done.cancel()
            for fd in readers:
                self._loop.remove_reader(fd)

    def _on_crash(self, _: object, details: dict[str, Any]) -> None:
        """A new collector loses nothing, whereas one that limps on may hang the run."""
        if not self._done.done():
            self._done.set_exception(details.get("exception") or RuntimeError(details["message"]))

    def _drain(self) -> None:
        """ZeroMQ's descriptor signals edges, so this must follow every use of the socket."""
        for _ in range(_BURST):
            if self._done.done() or not sockets.readable(self._socket):
                return
            sender, *frames = sockets.receive(self._socket)
            try:
                message, body = codec.decode(frames)
            except BadMessage as error:
                self._perform(self._ledger.refuse(sender, str(error)))
                continue
            if isinstance(message, Hello) and message.role == "learner":
                self._probe(learner_too=True)  # one that has gone must not keep its successor out
            running = not self._ledger.stopped
            self._perform(self._ledger.receive(sender, message, body))
            if running and self._ledger.stopped:
                self._loop.call_soon(self._see_off)
        self._loop.call_soon(self._drain)

    def _perform(self, sends: list[Send]) -> None:
        for peer, message, body in sends:  # grows as peers turn out to be gone
            if isinstance(message, Refusal):
                if peer in self._told:
                    continue  # a peer that never reads must not grow a queue
                self._told.append(peer)
                log.warning("The collector refused a peer: %s", message.reason)
            try:
                sockets.send(self._socket, [peer, *codec.encode(message, body)])
            except BadMessage as error:
                sends += self._ledger.refuse(peer, str(error))
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                    raise
                sends += self._ledger.lose(peer)

    def _see_off(self) -> None:
        """Waits for everyone to leave. A stop may be queued behind weights on a slow link."""
        if self._done.done():
            return
        self._probe(learner_too=True)
        if self._ledger.members.only_observers():
            self._done.set_result(None)
        else:
            self._loop.call_later(0.1, self._see_off)
            self._drain()

    def _probe(self, learner_too: bool) -> None:
        """Finds out who has gone. A stalled learner reads nothing, so pings would pile up there."""
        members = self._ledger.members
        spared = None if learner_too else members.learner
        self._perform([Send(p, Ping()) for p, m in members.by_peer.items() if m is not spared])

    def _on_events(self) -> None:
        for event in sockets.events(self._monitor):
            if event == zmq.EVENT_DISCONNECTED and not self._sweep_due:
                self._sweep_due = True
                self._loop.call_later(0.01, self._sweep, True)
            elif event & sockets.KEY_REJECTED and self._loop.time() > self._quiet_until:
                self._quiet_until = self._loop.time() + _COMPLAINT_SECONDS
                log.warning("The collector refused a connection: it has the wrong key, or none.")

    def _sweep(self, again: bool) -> None:
        """ZeroMQ says that someone left but not who, and may take a moment to forget them."""
        if self._done.done():
            return
        if again:
            self._sweep_due = False
            self._loop.call_later(0.3, self._sweep, False)
        self._probe(learner_too=False)
        self._drain()
