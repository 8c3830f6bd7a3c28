"""A worker written from docs/protocol.md alone, with nothing but pyzmq and msgpack.

    python scripts/foreign_worker.py ENDPOINT

It serves `pl.Spec("walk", workers=1, envs_per_worker=1, horizon=8)`: a random walk that ends three
steps from where it began, and pays 1 at the right-hand end.
"""

import hashlib
import os
import random
import struct
import sys

import msgpack
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

HORIZON = 8
TERMS = {"env": "walk", "workers": 1, "envs_per_worker": 1, "horizon": HORIZON}
CODES = {"int64": "q", "float32": "f", "bool": "?"}


class Walker:
    """One run's state."""

    def __init__(self) -> None:
        self.kept: dict[int, list[bytes]] = {}
        self.newest, self.epoch = -1, None

    def answer(self, ticket: dict) -> list[bytes]:
        header = {"kind": "answer", **{key: ticket[key] for key in ("run", "worker", "index")}}
        if "job" in ticket:
            header |= {"lane": "evaluate", "error": "This worker does not evaluate."}
            return [msgpack.packb(header)]
        self.kept = {i: frames for i, frames in self.kept.items() if i >= ticket["floor"]}
        if ticket["index"] > self.newest:
            self.newest = ticket["index"]
            self.kept[self.newest] = self.chunk(ticket, header)
        return self.kept.get(ticket["index"]) or [msgpack.packb(header | {"void": True})]

    def chunk(self, ticket: dict, header: dict) -> list[bytes]:
        if self.epoch != ticket.get("epoch", 0):
            self.epoch, self.position, self.sequence = ticket.get("epoch", 0), 0, 0
            self.random = random.Random(str([ticket.get(k, 0) for k in ("seed", "worker", "age")]))
            self.incarnation = random.getrandbits(63)
        obs, actions, rewards, ends, finals = [self.position], [], [], [], []
        for _ in range(HORIZON):
            actions.append(self.random.choice([-1, 1]))
            self.position += actions[-1]
            rewards.append(self.position == 3)
            ends.append(abs(self.position) == 3)
            if ends[-1]:
                finals.append(self.position)
                self.position = 0
            obs.append(self.position)
        columns = {
            "obs": ("int64", obs),
            "final_obs": ("int64", finals),
            "action": ("int64", actions),
            "reward": ("float32", rewards),
            "terminated": ("bool", ends),
            "truncated": ("bool", [False] * HORIZON),
            "valid": ("bool", [True] * HORIZON),
            "cut": ("bool", ends),
        }
        layout, frames = [], []
        for name, (dtype, values) in columns.items():
            shape = [len(values)] if name == "final_obs" else [len(values), 1]
            layout.append([[name], dtype, shape])
            data = struct.pack(f"<{len(values)}{CODES[dtype]}", *values)
            frames.append(data + bytes(-len(data) % 8))
        header |= {"layout": layout, "incarnation": self.incarnation, "sequence": self.sequence}
        self.sequence += 1
        return [msgpack.packb(header), *frames]


def secret_key(side: str) -> bytes:
    secret = os.environ["PIPELINE_KEY"].strip()
    return z85.encode(hashlib.sha256(f"pipeline {side} {secret}".encode()).digest())


def main(endpoint: str) -> None:
    socket = zmq.Context().socket(zmq.DEALER)
    socket.linger = 0
    if endpoint.startswith("tcp://"):
        socket.curve_secretkey = secret_key("client")
        socket.curve_publickey = zmq.curve_public(secret_key("client"))
        socket.curve_serverkey = zmq.curve_public(secret_key("server"))
    connections = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
    socket.connect(endpoint)
    hello = {"kind": "hello", "protocol": 1, "role": "worker", "token": random.getrandbits(63)}
    hello |= {"attempt": 0, "terms": TERMS, "pid": os.getpid()}
    welcomed, run, walker = False, None, None
    while True:
        if connections in zmq.select([socket, connections], [], [])[0]:
            recv_monitor_message(connections)
            welcomed, hello["attempt"] = False, hello["attempt"] + 1
            socket.send(msgpack.packb(hello))
            continue
        message = msgpack.unpackb(socket.recv_multipart()[0])
        if message["kind"] == "stop":
            return
        if message["kind"] == "refusal":
            sys.exit(message["reason"])
        if message["kind"] == "welcome":
            welcomed, hello["slot"] = message["attempt"] == hello["attempt"], message.get("slot", 0)
        elif message["kind"] == "ticket" and welcomed:
            if run != (message["run"], message["worker"]):
                run, walker = (message["run"], message["worker"]), Walker()
            socket.send_multipart(walker.answer(message))


if __name__ == "__main__":
    main(sys.argv[1])
