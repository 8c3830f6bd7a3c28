"""A worker's share of the protocol, without I/O: each ticket is filled at most once, in order."""

from collections.abc import Callable

from pipeline.wire.codec import Body
from pipeline.wire.messages import LANES, Answer, Lane, Ticket

Reply = tuple[Answer, Body]


class Outbox:
    """Keeps every answer until its permit returns, so that anything in between can be resent."""

    def __init__(self) -> None:
        self._kept: dict[Lane, dict[int, Reply]] = {lane: {} for lane in LANES}
        self._newest = dict.fromkeys(LANES, -1)

    def answer(self, ticket: Ticket, fill: Callable[[Ticket], Reply]) -> Reply:
        kept = self._kept[ticket.lane]
        for index in [index for index in kept if index < ticket.floor]:
            del kept[index]
        if ticket.index > self._newest[ticket.lane] and not ticket.outdated:
            kept[ticket.index] = fill(ticket)
            self._newest[ticket.lane] = ticket.index
        # An older ticket was a predecessor's. Filling it now would put our chunks out of order.
        return kept.get(ticket.index) or (ticket.answer(void=True), ())
