"""Who is connected to the collector, and in which slot."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from pipeline.data.errors import Refused
from pipeline.data.schema import differences
from pipeline.data.spec import MAX_WORKERS
from pipeline.wire.messages import PROTOCOL, Hello, Roster

#: Names one connection.
Peer = Hashable


@dataclass(eq=False)
class Member:
    peer: Peer
    hello: Hello
    slot: int = 0
    #: Name the version and the tensors last sent on this connection.
    version: object = None
    tensors: object = None


class Members:
    def __init__(self, terms: dict[str, Any]) -> None:
        self._terms = terms
        self.by_peer: dict[Peer, Member] = {}
        self.learner: Member | None = None
        self.workers: list[Member | None] = [None] * terms["workers"]
        self._awaited = set(range(terms["workers"]))  # the spec's slots that no one has held yet

    def seat(self, peer: Peer, hello: Hello) -> tuple[Member, Member | None]:
        """A place for a newcomer, and whoever must leave it first. Raises `Refused` if none."""
        if hello.protocol != PROTOCOL:
            raise Refused(
                f"it speaks protocol {hello.protocol}, but the collector speaks {PROTOCOL}. "
                "Install the same release everywhere."
            )
        if hello.role == "observer":
            return Member(peer, hello), None
        # A worker in another language states only the terms that it knows.
        expected = {name: value for name, value in self._terms.items() if name in hello.terms}
        if different := differences(hello.terms, expected, "the collector's"):
            raise Refused(f"in its spec, {different}.")
        if hello.role == "enricher":
            if not self._terms["enrichers"]:
                raise Refused("the spec has no work for it. Set enrich, and enrichers above 0.")
            return Member(peer, hello), None
        if hello.role == "learner":
            if not _may_take(hello, self.learner):
                raise Refused("another learner has taken over.")
            return Member(peer, hello), self.learner
        slot = self._slot(hello)
        self.workers += [None] * (slot + 1 - len(self.workers))
        return Member(peer, hello, slot), self.workers[slot]

    def add(self, member: Member) -> None:
        self.by_peer[member.peer] = member
        self._place(member, member)

    def remove(self, member: Member) -> None:
        del self.by_peer[member.peer]
        self._place(member, None)

    def worker(self, slot: int) -> Member | None:
        return self.workers[slot] if slot < len(self.workers) else None

    def only_observers(self) -> bool:
        return all(member.hello.role == "observer" for member in self.by_peer.values())

    def roster(self) -> Roster:
        pids = tuple(worker.hello.pid if worker else None for worker in self.workers)
        left = tuple(i for i, pid in enumerate(pids) if pid is None and i not in self._awaited)
        return Roster(pids, sum(m.hello.role == "enricher" for m in self.by_peer.values()), left)

    def _place(self, member: Member, holder: Member | None) -> None:
        if member.hello.role == "learner":
            self.learner = holder
        elif member.hello.role == "worker":
            self.workers[member.slot] = holder
            self._awaited.discard(member.slot)

    def _slot(self, hello: Hello) -> int:
        limit = len(self.workers) if self._terms["order"] == "strict" else MAX_WORKERS
        wish = hello.slot
        if wish is not None and wish < limit and _may_take(hello, self.worker(wish)):
            return wish
        if hello.claim:
            raise Refused(f"slot {wish} has a newer worker, or is not one of the {limit} slots.")
        vacant = [*self.workers, None].index(None)
        if vacant >= limit:
            raise Refused(
                f'all {limit} worker slots are taken. Raise workers, or use order="arrival".'
            )
        return vacant


def _may_take(hello: Hello, holder: Member | None) -> bool:
    return holder is None or hello.claim > holder.hello.claim or hello.token == holder.hello.token
