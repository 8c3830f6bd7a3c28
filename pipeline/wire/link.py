"""A peer's connection to the collector, which heals by starting the conversation again."""

import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq
import zmq.asyncio

from pipeline.data.blocks import BYTE, empty
from pipeline.data.errors import BadMessage, Refused
from pipeline.wire import codec, sockets
from pipeline.wire.codec import Body
from pipeline.wire.layout import check_fit, size_of
from pipeline.wire.messages import PROTOCOL, Answer, Hello, Message, Refusal, Role, Stop, Welcome

log = logging.getLogger("pipeline")

#: Seconds after which a wait says whom it is waiting for.
PATIENCE = 10.0
_WATCHED = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | sockets.HANDSHAKE_FAILED
_ABSENCE = 2.0  # seconds without a collector, after which a stop is given up
_FAILURES = 5  # one failed handshake may be a collector that was just dying


def new_token() -> int:
    return secrets.randbits(63)


class Link:
    """Says hello on every new connection, and passes on nothing until that is answered.

    So a `Welcome` from `receive` means that whatever was sent before it may have been lost, and
    that nothing older will follow it.
    """

    def __init__(self, endpoint: str, role: Role, terms: dict[str, Any], insecure: bool) -> None:
        self.endpoint = endpoint
        self.hello = Hello(PROTOCOL, role, new_token(), terms=terms, pid=os.getpid())
        self.welcomed = False
        self._insecure = insecure
        # Freeing one of pyzmq's zero-copy frames swallows a Ctrl-C, so users' processes make none.
        self._copy = role in ("learner", "observer")
        self._path = sockets.ipc_path(endpoint)
        self._context = zmq.Context()
        self._connect()

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: Message, body: Body = ()) -> None:
        """Drops the message if there is no collector: the next `Welcome` makes up for that."""
        if self.welcomed:
            sockets.send(self._socket, codec.encode(message, body), self._copy)

    def receive(self) -> Iterator[tuple[Message, Body]]:
        """The messages that have arrived. Raises `Refused` if the collector turns us away."""
        while True:
            for event in sockets.events(self._monitor):  # each time: a ticket can take minutes
                self._on_event(event)
            if not sockets.readable(self._socket):
                return
            try:
                message, body = self._next()
            except BadMessage as error:
                reason = f"{self.endpoint} is not a collector that we can read. {error}"
                raise Refused(reason) from None
            if isinstance(message, Refusal):
                self.welcomed = False
                raise Refused(f"The collector refused this {self.hello.role}: {message.reason}")
            if isinstance(message, Welcome):
                self.welcomed = message.attempt == self.hello.attempt
                self.hello.slot = message.slot
            if self.welcomed or isinstance(message, Stop):
                yield message, body

    def wait(self, seconds: float) -> None:
        """Returns when there may be something to receive, or after `seconds`."""
        zmq.zmq_poll(self._polled, max(1, round(seconds * 1000)))

    async def wait_async(self, seconds: float) -> None:
        """The same, letting other tasks run. It receives nothing, so cancelling loses nothing."""
        poller = zmq.asyncio.Poller()
        for sock, flags in self._polled:
            poller.register(sock, flags)
        await poller.poll(max(1, round(seconds * 1000)))

    def messages(self) -> Iterator[tuple[Message, Body]]:
        """Every message until the collector says to stop, however long they take."""
        heard, patience = time.monotonic(), PATIENCE
        while True:
            for message, body in self.receive():
                if isinstance(message, Stop):
                    return
                yield message, body
            self.wait(1.0)
            if self.welcomed:
                heard, patience = time.monotonic(), PATIENCE
            elif time.monotonic() - heard > patience:
                role = self.hello.role
                log.warning("This %s is waiting for a collector at %s.", role, self.endpoint)
                patience *= 2

    def reconnect(self) -> None:
        """Abandons the connection, and any message that was half sent or half handled."""
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(0)
        self._connect()

    def stop_run(self) -> None:
        """Says to stop, on each new connection, until the collector says so too or stays away."""
        self.send(Stop())
        heard = time.monotonic()
        with suppress(Refused):  # then the run is another learner's
            while time.monotonic() - heard < _ABSENCE:
                self.wait(0.1)
                for message, _ in self.receive():
                    if isinstance(message, Stop):
                        return
                    if isinstance(message, Welcome):
                        self.send(Stop())
                heard = time.monotonic() if self.welcomed else heard
            log.warning("No collector at %s heard that the stream has ended.", self.endpoint)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _next(self) -> tuple[Message, Body]:
        """Where frames are copied, they go straight to where they stay: the body is one array."""
        if not self._copy:
            return codec.decode(sockets.receive(self._socket))
        message, _ = codec.decode([sockets.receive_first(self._socket)])
        layout = message.layout if isinstance(message, Answer) else ()
        memory = empty((size_of(layout),), BYTE)
        check_fit(layout, sockets.receive_rest(self._socket, memory.data))
        return message, [memory]

    def _connect(self) -> None:
        self.welcomed = False
        self._failures = 0
        self._socket = sockets.open_socket(self._context, zmq.DEALER)
        self._monitor = self._socket.get_monitor_socket(_WATCHED, f"inproc://events-{new_token()}")
        self._polled = [(self._socket, int(zmq.POLLIN)), (self._monitor, int(zmq.POLLIN))]
        sockets.connect(self._socket, self.endpoint, self._insecure)

    def _on_event(self, event: int) -> None:
        self.welcomed = False
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            if self._path and self._path.exists() and self._path.stat().st_uid != os.geteuid():
                raise Refused(f"{self._path} belongs to another user. Use a private directory.")
            self._failures = 0
            self.hello.attempt += 1
            sockets.send(self._socket, codec.encode(self.hello))
        elif event & sockets.HANDSHAKE_FAILED:
            self._failures += 1
            never_worked = self._failures >= _FAILURES and not self.hello.attempt
            if never_worked or event & sockets.KEY_REJECTED:
                raise Refused(
                    f"The handshake with {self.endpoint} failed: the two sides have different "
                    "keys, or only one is insecure. Set the same PIPELINE_KEY on both. If that is "
                    "a tunnel or a proxy, start the collector behind it first."
                )
