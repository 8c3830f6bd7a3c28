"""Every message of the protocol. docs/protocol.md describes the conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

PROTOCOL = 1

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Role = Literal["learner", "worker", "enricher", "observer"]

#: One array of a message's body: its path, dtype and shape.
Column = tuple[tuple[str | int, ...], str, tuple[Count, ...]]
Layout = tuple[Column, ...]

#: A worker's tickets run in two lanes, each with its own indices, permits and order.
Lane = Literal["train", "evaluate"]
LANES: tuple[Lane, ...] = ("train", "evaluate")

#: The column of an evaluation's answer that holds a video file's bytes.
VIDEO = ("video file",)
#: Its environments' rows follow one another. This column says which of them each row is from.
ORIGIN = ("environment or agent",)


class _Message(Struct, tag_field="kind", tag=str.lower, omit_defaults=True, gc=False):
    pass


class Hello(_Message):
    """Opens every connection. Whatever was under way on an earlier one starts again."""

    protocol: int
    role: Role
    #: Names this process. Each of its hellos has a higher `attempt`.
    token: Count
    attempt: Count = 0
    terms: dict[str, Any] = {}
    pid: Count = 0
    #: A worker's wish for a slot.
    slot: Count | None = None
    #: Fences out a holder with a lower claim. It is the sender's start time, so the newest wins.
    claim: Count = 0
    #: From a learner: the layout of a chunk of its run, which all others must resemble.
    layout: Layout = ()


class Welcome(_Message):
    attempt: Count
    slot: Count = 0


class Refusal(_Message):
    """The collector has forgotten this peer."""

    reason: str


class Ping(_Message):
    """Needs no reply: failing to send it is how the collector finds out who has gone."""


class Stop(_Message):
    """The stream has reached its `total_steps`, and everyone exits. The learner gets it back."""


class Weights(_Message):
    """The version that the following tickets on this connection use.

    The body holds its tensors. Without one, they are those last sent on the connection.
    """

    run: Count
    version: int
    settings: dict[str, Any] = {}
    #: The mode that each layer with a `train` method of its own was in.
    training: tuple[bool, ...] = ()


class Job(Struct, omit_defaults=True, gc=False):
    """A share of an evaluation: this many episodes in fresh copies of a worker's environments."""

    worker: Count
    episodes: Count
    #: Whether the learner wants all columns, and not just rewards and flags.
    rows: bool = False
    #: The suffix of a video format, if one is wanted.
    video: Literal["", ".mp4", ".gif"] = ""


class Ticket(_Message):
    """The right to make one chunk. The learner sends it to return a permit."""

    run: Count
    worker: Count
    index: Count
    #: The learner is done with this worker's tickets below `floor`, in this lane.
    floor: Count
    version: int
    seed: Count
    #: Environments are reset when `epoch` changes. `age` counts this worker's tickets since then.
    epoch: Count = 0
    age: Count = 0
    #: Equal on processes that can share memory.
    host: str = ""
    job: Job | None = None
    #: It waited in a vacant slot while the run went on to later versions.
    outdated: bool = False

    @property
    def lane(self) -> Lane:
        return "train" if self.job is None else "evaluate"

    def answer(self, **fields: Any) -> "Answer":
        return Answer(self.run, self.worker, self.index, self.lane, **fields)


class Handle(Struct, gc=False):
    """Names a shared-memory segment that holds some of a chunk's columns."""

    host: str
    pid: Count
    fd: Count
    serial: Count
    layout: Layout


class Answer(_Message):
    """What became of a ticket: a chunk, an `error`, or nothing (`void`)."""

    run: Count
    worker: Count
    index: Count
    lane: Lane = "train"
    layout: Layout = ()
    shared: Handle | None = None
    #: Names an unbroken stretch of experience, and this chunk's place in it.
    incarnation: Count = 0
    sequence: Count = 0
    #: Time spent on "environment", "policy", "enricher" and "waiting".
    seconds: dict[str, Seconds] = {}
    #: Tracebacks of the exceptions that were answered with a restart.
    restarts: tuple[str, ...] = ()
    #: The settings that no `configure` took.
    ignored: tuple[str, ...] = ()
    error: str | None = None
    void: bool = False

    @property
    def has_chunk(self) -> bool:
        return self.error is None and not self.void


class Enrich(_Message):
    """Asks an enricher for the added columns of the chunk in the body."""

    serial: Count
    ticket: Ticket
    answer: Answer


class Enriched(_Message):
    """The body holds the added columns, which `answer` lays out."""

    serial: Count
    answer: Answer


class Roster(_Message):
    """Who is connected: the process id in each worker slot, and the number of enrichers."""

    workers: tuple[Count | None, ...]
    enrichers: Count
    #: The vacant slots, other than those whose first worker has yet to come.
    left: tuple[Count, ...] = ()


class Report(_Message):
    """Figures for observers: from the learner now and then, and to an observer that sends one."""

    figures: dict[str, Any] = {}


Message = (
    Hello
    | Welcome
    | Refusal
    | Ping
    | Stop
    | Weights
    | Ticket
    | Answer
    | Enrich
    | Enriched
    | Roster
    | Report
)
