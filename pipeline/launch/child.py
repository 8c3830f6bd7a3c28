"""The life of a process that a supervisor has forked."""

import gc
import io
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import pipeline as pl
from pipeline.data.errors import Refused
from pipeline.launch.orders import Orders, Post
from pipeline.policy.pulse import Pulse
from pipeline.wire.sockets import ipc_path

#: The exit status of a process that the collector turned away, which a restart would not help.
REFUSED = 78
_LAST_WORDS_CHARS = 8000


def live(orders: Orders, post: Post, pulse: Pulse, last_words: Connection, lifeline: int) -> None:
    """Holds the post. If the pipe `lifeline` closes, it dies with all that it has started."""
    os.setpgid(0, 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # or being killed would lose what it printed
    threading.Thread(target=_die_with_supervisor, args=[lifeline], daemon=True).start()
    try:
        _work(orders, post, pulse)
    except Refused as error:
        last_words.send(str(error))
        sys.exit(REFUSED)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and not isinstance(error.code, str):
            raise  # its status says it all
        last_words.send(f"{error}\n\nRemote {traceback.format_exc()}"[-_LAST_WORDS_CHARS:])
        sys.exit(1)
    finally:
        _flush_files()


def _work(orders: Orders, post: Post, pulse: Pulse) -> None:
    insecure = orders.insecure
    if post.role == "collector":
        from pipeline.collector.server import serve

        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # it has nothing to put away
        serve(orders.parcel.terms, [orders.endpoint, orders.local], insecure)
    elif post.role == "worker":
        spec = orders.parcel.open(warn=post.number == 0)
        pl.Worker(spec, nearest(orders), insecure=insecure).run(slot=post.number, pulse=pulse)
    else:
        spec = orders.parcel.open(warn=False)
        pl.Enricher(spec, orders.endpoint, insecure=insecure).run(pulse=pulse)


def nearest(orders: Orders) -> str:
    """The socket file, which brings shared memory with it, for a worker beside the learner."""
    from pipeline.wire import segments

    path = ipc_path(orders.local)
    near = orders.host == segments.host() and path and os.path.isdir(path.parent)
    return orders.local if near else orders.endpoint


def _flush_files() -> None:
    """A forked process exits without doing so, which would lose the end of an environment's log."""
    for x in gc.get_objects():
        if issubclass(type(x), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with suppress(OSError, ValueError):
                if os.path.isfile(x.fileno()):  # a pipe could block
                    x.flush()


def _die_with_supervisor(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
