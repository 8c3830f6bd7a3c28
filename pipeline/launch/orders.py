"""What a launcher tells a supervisor, and what it hears back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pipeline.launch.parcel import Parcel

GRACE = 3.0  # seconds between asking processes to stop and killing them


class Post(NamedTuple):
    role: Literal["collector", "worker", "enricher"]
    number: int = 0

    def __str__(self) -> str:
        return "the collector" if self.role == "collector" else f"{self.role} {self.number}"


class Event(NamedTuple):
    kind: Literal["started", "restarted", "failed"]
    post: Post
    pid: int | None = None
    reason: str = ""


Report = Callable[[Event], None]


@dataclass(frozen=True)
class Orders:
    parcel: Parcel
    endpoint: str
    #: The learner's way to the collector, which binds both. It is a socket file.
    local: str
    #: The `segments.host` of the workers that take that way too, if any do.
    host: str | None
    insecure: bool
    #: What to run, and how many restarts each has already had.
    posts: dict[Post, int]
    #: To remove at the end.
    directory: str | None = None

    def on_loss(self, post: Post, restarts: int, reason: str) -> Event:
        """What becomes of a process that is lost after this many restarts."""
        if restarts < (limit := self.parcel.max_restarts):
            return Event("restarted", post, reason=reason)
        return Event("failed", post, reason=f"{reason}\nmax_restarts is {limit}.")

    def after(self, event: Event) -> "Orders":
        """The orders for a successor of the supervisor that reported this."""
        posts = dict(self.posts)
        posts[event.post] += event.kind == "restarted"
        if event.kind == "failed":
            del posts[event.post]
        return replace(self, posts=posts)
