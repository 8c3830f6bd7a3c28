"""Messages as ZeroMQ frames: a msgpack header, then a body of raw bytes cut into frames.

Every limit is checked before sending, and again before anything is allocated for a message.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from pipeline.data.errors import BadMessage
from pipeline.wire.messages import Hello, Message, Report, Weights

MAX_HEADER_BYTES = 2**20
MAX_NESTING = 32
MAX_FRAME_BYTES = 2**24
MAX_FRAMES = 4096
MAX_CHUNK_BYTES = 2**32
MAX_WEIGHTS_BYTES = 2**34

#: Anything with the buffer protocol whose `len` is its size in bytes.
Frame = Any
Body = Sequence[Frame]

_encoder = msgspec.msgpack.Encoder()
_skimmer, _decoder = msgspec.msgpack.Decoder(msgspec.Raw), msgspec.msgpack.Decoder(Message)
_FREE_FORM = {Hello: "terms", Weights: "settings", Report: "figures"}


def encode(message: Message, body: Body = ()) -> list[Frame]:
    header = _encoder.encode(message)
    frames: list[Frame] = [header]
    for frame in body:
        if len(frame) <= MAX_FRAME_BYTES:
            frames.append(frame)
        else:
            view, size = memoryview(frame), MAX_FRAME_BYTES
            frames += [view[start : start + size] for start in range(0, len(view), size)]
    _check_header(header)
    if body:
        _check_body(message, frames[1:])
    return frames


def decode(frames: Sequence[Frame]) -> tuple[Message, Body]:
    """Raises `BadMessage`, and nothing else, for whatever is not a message of this protocol."""
    _check_header(frames[0])
    try:
        # The first pass allocates nothing, and shows that lists are as long as they claim.
        message: Message = _decoder.decode(_skimmer.decode(frames[0]))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadMessage(f"A header is malformed: {str(error)[:200]!r}.") from None
    if free_form := _FREE_FORM.get(type(message)):
        plain(getattr(message, free_form), free_form)
    if body := frames[1:]:
        _check_body(message, body)
    return message, body


def plain(value: Any, name: str, depth: int = 0) -> Any:
    """A copy of `value` as it would arrive, if it is made only of what a header can carry."""
    if hasattr(type(value), "tolist"):  # NumPy's and torch's
        value = value.tolist()
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise BadMessage(f"{name} does not fit in 64 bits.")
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if depth >= MAX_NESTING:
        raise BadMessage(f"{name} is nested more than {MAX_NESTING} deep.")
    if isinstance(value, (list, tuple)):
        return [plain(item, name, depth + 1) for item in value]
    if isinstance(value, dict):
        if wrong := [key for key in value if not isinstance(key, str)]:
            raise BadMessage(f"{name} has the key {wrong[0]!r:.40}, but keys must be strings.")
        return {key: plain(item, name, depth + 1) for key, item in value.items()}
    raise BadMessage(
        f"{name} holds a {type(value).__name__}, but only plain values can be sent: numbers, "
        "strings, None, and lists and string-keyed dicts of them."
    )


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise BadMessage(f"{what} would take {size:,} bytes, but the limit is {limit:,}.")


def _check_header(header: Frame) -> None:
    check_size("A header", len(header), MAX_HEADER_BYTES)


def _check_body(message: Message, body: Body) -> None:
    if len(body) > MAX_FRAMES:
        raise BadMessage(f"A message has {len(body)} frames, but the limit is {MAX_FRAMES}.")
    if isinstance(message, Weights):
        check_size("The weights", sum(map(len, body)), MAX_WEIGHTS_BYTES)
    else:
        check_size("A chunk", sum(map(len, body)), MAX_CHUNK_BYTES)
