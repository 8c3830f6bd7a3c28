import pipeline as pl
from pipeline.collector.ledger import Ledger
from pipeline.wire import messages as m
from tests.collector.simulation import BODY, LAYOUT


class Table:
    """A ledger with a learner, to which tests add peers."""

    def __init__(self, **options):
        self.terms = pl.Spec("Toy", horizon=1, **options).terms()
        self.ledger = Ledger(self.terms)
        self.join("learner", "learner")
        self.ledger.receive("learner", m.Weights(7, 0))

    def join(self, peer, role="worker", **fields):
        fields = {"protocol": m.PROTOCOL, "terms": self.terms, **fields}
        return self.ledger.receive(peer, m.Hello(role=role, token=hash(peer) % 2**60, **fields))

    def ticket(self, worker, index, floor=0):
        return self.ledger.receive("learner", m.Ticket(7, worker, index, floor, 0, 0))

    def answer(self, peer, worker, index, layout=LAYOUT, body=BODY):
        return self.ledger.receive(peer, m.Answer(7, worker, index, layout=layout), body)
