"""The library's own exceptions."""


class WorkerError(RuntimeError):
    """User code raised in another process, or a process was lost for good. The stream has ended."""


class Refused(ConnectionError):
    """The collector will not work with this process: its spec, key or slot does not fit."""


class BadMessage(ValueError):
    """A message is malformed or past a limit of the protocol."""
