import msgpack
import numpy as np
import pytest
import zmq

from pipeline.data.errors import BadMessage, Refused
from pipeline.wire import codec, layout, sockets
from pipeline.wire import messages as m
from pipeline.wire.link import Link
from tests.helpers import PROGRAMS, assert_same, eventually


def test_columns_survive_being_cut_into_frames():
    columns = {
        ("obs", "a", 0): np.arange(3_000_001, dtype=np.float64),
        ("flag",): np.array([[True, False, True]]).T,
        ("odd",): np.arange(2**22 + 1).astype(np.uint8),
        ("none",): np.zeros((0, 4), np.float16),
        ("strided",): np.arange(12, dtype=np.uint16).reshape(3, 4).T,
    }
    described, body = layout.pack(columns)
    frames = codec.encode(m.Answer(1, 2, 3, layout=described), body)
    answer, body = codec.decode(frames)
    assert len(body) == 6 and max(map(len, body)) == codec.MAX_FRAME_BYTES
    arrived = layout.views(answer.layout, layout.join(body))
    assert_same(tuple(arrived.values()), tuple(columns.values()))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: codec.encode(m.Weights(1, 1, {"text": "x" * 2**20})),
            "header would take .* limit is 1,048,576",
        ),
        (lambda: codec.decode([bytes(2**20 + 1)]), "header would take"),
        (lambda: codec.decode([b"\xdd\xff\xff\xff\xff"]), "malformed"),
        (lambda: codec.decode([b"\x91" * 100_000]), "malformed"),
        (lambda: codec.decode([*codec.encode(m.Ping()), *[b""] * 5000]), "5000 frames"),
        (
            lambda: codec.decode([msgpack.packb({"kind": "report", "figures": {"a": nested(40)}})]),
            "nested",
        ),
        (lambda: codec.encode(m.Answer(1, 1, 1), [bytes(2**24)] * 257), "chunk would take"),
        (lambda: codec.encode(m.Weights(1, 1), [bytes(2**24)] * 1025), "weights would take"),
        (lambda: layout.allocate(((("obs",), "float64", (2**15, 2**15)),)), "chunk would take"),
        (lambda: layout.size_of(((("obs",), "object", (1,)),)), "impossible"),
    ],
)
def test_limits(attempt, message):
    with pytest.raises(BadMessage, match=message):
        attempt()


def test_fuzzed_messages_raise_only_our_own_errors(run_python):
    output = run_python(PROGRAMS / "fuzz_messages.py")
    assert output.split() == ["malformed", "Refusal", "Answer"]


@pytest.mark.parametrize("frames", [[], [8], [8, 0, 8, 8], [24]])
def test_a_learner_refuses_a_body_that_does_not_fit_its_columns(endpoint, frames):
    answer = m.Answer(1, 2, 3, layout=((("x",), "uint8", (16,)),))
    with (
        zmq.Context() as context,
        sockets.open_socket(context, zmq.ROUTER) as collector,
        Link(endpoint, "learner", {}, insecure=False) as link,
    ):
        sockets.bind(collector, endpoint, insecure=False)
        eventually(lambda: list(link.receive()) or sockets.readable(collector))
        peer, _ = sockets.receive(collector)
        sockets.send(collector, [peer, *codec.encode(answer, list(map(bytes, frames)))])
        with pytest.raises(Refused, match=f"A body has {sum(frames)} bytes, but .* need 16"):
            eventually(lambda: list(link.receive()))
