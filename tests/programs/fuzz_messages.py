"""Feeds damaged messages to a ledger, under a memory cap. What passes must be readable."""

import collections
import logging
import random
import resource

import msgpack
import psutil

import pipeline as pl
from pipeline.data.errors import BadMessage
from pipeline.wire import codec, segments
from pipeline.wire import messages as m
from pipeline.wire.layout import join
from pipeline.wire.parts import read_part
from tests.collector.simulation import BODY, LAYOUT
from tests.collector.table import Table

logging.disable()
cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
rng, outcomes, spec = random.Random(0), collections.Counter(), pl.Spec("Toy", horizon=1)
reader = segments.Reader(1)
answer = m.Answer(7, 0, 0, layout=LAYOUT, seconds={"policy": 1.0})
shared = m.Answer(7, 0, 0, layout=LAYOUT[1:], shared=m.Handle(segments.host(), 1, 0, 0, LAYOUT[:1]))
samples = [(answer, BODY)] * 4 + [(shared, [BODY[0][16:]]), (m.Ticket(7, 0, 1, 0, 0, 0), ())]
samples += [
    (m.Hello(1, role, 5, terms={"horizon": 1}, slot=0, layout=LAYOUT), ())
    for role in ("worker", "learner")
]
NUMBERS = [0, 1, -1, 2, 2**31, 2**63 - 1, 2**64 - 1, 1e308]
ODD = [None, *NUMBERS, "", "obs", "state", "bool", [], [[]], {}, True, b"x"]


def twist(node):
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if node[key] and isinstance(node[key], (dict, list)) and rng.random() < 0.9:
        return twist(node[key])
    if isinstance(node, list) and rng.random() < 0.3:
        return node.insert(key, rng.choice([*ODD, *node]))
    node[key] = rng.choice(ODD)


for trial in range(40_000):
    header, *body = map(bytearray, codec.encode(*rng.choice(samples)))
    if trial % 2:
        target = rng.choice([header, header, *body])
        for _ in range(rng.randint(1, 3)):
            byte = rng.choice([0, 1, 0xDC, 0xDD, 0xDF, 0xC7, rng.randrange(256)])
            target[rng.randrange(len(target))] = byte
    else:
        fields = msgpack.unpackb(header)
        twist(fields)
        header = msgpack.packb(fields)
    try:
        message, body = codec.decode([header, *body])
    except BadMessage:
        outcomes["malformed"] += 1
        continue
    table = Table()
    table.join("worker")
    table.ticket(0, 0)
    for send in table.ledger.receive("worker", message, body):
        codec.decode(codec.encode(send.message, send.body))
        outcomes[type(send.message).__name__] += 1
        delivered = isinstance(send.message, m.Answer) and send.message.has_chunk
        try:
            part = delivered and read_part(send.message, join(send.body), spec, reader, keep=True)
        except PermissionError as error:  # for which a learner asks for the chunk again
            assert "denies access to the shared memory" in str(error)
            continue
        if part:
            pl.Chunk([part]).transitions()
print(*(name for name in ("malformed", "Refusal", "Answer") if outcomes[name] > 500))
