"""ZeroMQ sockets that are closed to strangers: private files for ipc, CURVE for tcp."""

import os
import re
import socket
import stat
from pathlib import Path

import zmq
from zmq.utils.monitor import parse_monitor_message

from pipeline.wire.codec import MAX_FRAME_BYTES, Frame
from pipeline.wire.keys import key_pair, shared_secret

_MAX_IPC_BYTES = 103  # macOS's limit; Linux allows 107
_COPY_BYTES = 2**19  # below this, a copy costs less than the thread that pyzmq wakes to avoid one
_HEARTBEAT_MS, _SILENCE_MS = 2_000, 15_000
_NOW, _MORE, _EVENTS, _POLLIN = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)
_RCVMORE = int(zmq.RCVMORE)

KEY_REJECTED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
HANDSHAKE_FAILED = KEY_REJECTED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL

# pyzmq's C layer, without the enum arithmetic and routing checks of its Python wrappers.
_send, _recv, _get = zmq.backend.Socket.send, zmq.backend.Socket.recv, zmq.backend.Socket.get
_recv_into = zmq.backend.Socket.recv_into


def ipc_path(endpoint: str) -> Path | None:
    """The socket file of an ipc endpoint, or None for tcp. Anything else is refused."""
    if port := re.fullmatch(r"tcp://[^\s/]+:(\d+)", str(endpoint)):
        if not 0 < int(port[1]) < 65536:
            raise ValueError(f"The port of {endpoint} must be between 1 and 65535.")
        return None
    if not re.fullmatch(r"ipc://[^@*].*", str(endpoint)):
        raise ValueError(f"The endpoint {endpoint!r} must be ipc://PATH or tcp://HOST:PORT.")
    path = Path(endpoint.removeprefix("ipc://"))
    if len(bytes(path)) > _MAX_IPC_BYTES:
        raise ValueError(
            f"The path of {endpoint} is too long: the limit is {_MAX_IPC_BYTES} bytes."
        )
    return path


def open_socket(context: zmq.Context, kind: int) -> zmq.Socket:
    """The collector's ROUTER or a peer's DEALER, to `bind` or `connect`."""
    sock: zmq.Socket = context.socket(kind)
    sock.linger = 0
    # Permits bound the queues. A high-water mark would only drop messages, or block heartbeats.
    sock.sndhwm = sock.rcvhwm = 0
    sock.maxmsgsize = MAX_FRAME_BYTES + 64  # CURVE adds to each frame
    sock.heartbeat_ivl, sock.heartbeat_timeout = _HEARTBEAT_MS, _SILENCE_MS
    if kind == zmq.ROUTER:
        sock.router_mandatory = True
        sock.backlog = socket.SOMAXCONN
    else:
        sock.reconnect_ivl, sock.connect_timeout = 50, 5_000
    return sock


def secured(endpoint: str, insecure: bool) -> bool:
    return ipc_path(endpoint) is None and not insecure


def connect(sock: zmq.Socket, endpoint: str, insecure: bool) -> None:
    if secured(endpoint, insecure):
        secret = shared_secret()
        sock.curve_publickey, sock.curve_secretkey = key_pair(secret, "client")
        sock.curve_serverkey = key_pair(secret, "server").public
    sock.ipv6 = "[" in endpoint
    sock.connect(endpoint.replace("//*:", "//127.0.0.1:"))


def bind(sock: zmq.Socket, endpoint: str, insecure: bool) -> None:
    """Binds without taking a live endpoint or deleting a file, as ZeroMQ's own ipc bind would.

    An endpoint keeps the security that the socket had when it was bound. That cannot be taken off
    again, so bind socket files first.
    """
    if secured(endpoint, insecure):
        sock.curve_server, sock.curve_secretkey = True, key_pair(shared_secret(), "server").secret
        sock.zap_domain, sock.zap_enforce_domain = b"pipeline", True
    sock.ipv6 = "[" in endpoint
    sock.use_fd = _listen(path) if (path := ipc_path(endpoint)) else -1
    try:
        sock.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
    except zmq.ZMQError as error:
        raise OSError(
            error.errno, f"Cannot listen on {endpoint}: {os.strerror(error.errno or 0)}"
        ) from None


def _listen(path: Path) -> int:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.path.lexists(path):
        remove_dead_socket(path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        return listener.detach()


def check_free(endpoint: str, insecure: bool) -> None:
    """Raises what `bind` would."""
    with zmq.Context() as context, context.socket(zmq.ROUTER) as sock:
        bind(sock, endpoint, insecure)
    if path := ipc_path(endpoint):
        path.unlink()


def remove_dead_socket(path: Path) -> None:
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise FileExistsError(f"{path} exists and is not a socket. Choose another endpoint.")
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
        else:
            raise FileExistsError(f"{path} is already in use. Choose another endpoint.")


def send(sock: zmq.Socket, frames: list[Frame], copy: bool = False) -> None:
    """Never blocks. Without `copy`, large frames must not change afterwards."""
    last = len(frames) - 1
    for i, frame in enumerate(frames):
        _send(sock, frame, _NOW if i == last else _NOW | _MORE, copy or len(frame) < _COPY_BYTES)


def readable(sock: zmq.Socket) -> bool:
    return bool(_get(sock, _EVENTS) & _POLLIN)  # type: ignore[operator]


def receive(sock: zmq.Socket) -> list[Frame]:
    """The frames of a message that is ready. The first is bytes, and the rest are no copies."""
    frames: list[Frame] = [receive_first(sock)]
    while _get(sock, _RCVMORE):
        frames.append(_recv(sock, _NOW, False))
    return frames


def receive_first(sock: zmq.Socket) -> Frame:
    return _recv(sock, _NOW, True)


def receive_rest(sock: zmq.Socket, memory: memoryview) -> int:
    """Joins a message's other frames in `memory`, as far as they fit. Returns their whole size."""
    size = 0
    while _get(sock, _RCVMORE):
        size += _recv_into(sock, memory[size:], flags=_NOW)
    return size


def events(monitor: zmq.Socket) -> list[int]:
    """What has happened to a socket's connections since the last call."""
    seen: list[int] = []
    while readable(monitor):
        seen.append(parse_monitor_message(monitor.recv_multipart())["event"])
    return seen
