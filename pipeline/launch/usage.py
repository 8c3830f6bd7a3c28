"""Which variables users' code reads and changes, as far as its bytecode shows."""

from collections import defaultdict
from types import FunctionType
from typing import Any

from pipeline.policy.references import instructions, is_installed, variables

_MUTATORS = ("append", "extend", "insert", "pop", "remove", "setdefault", "update")


class Usage:
    """An owner is "" for a global variable, "Name()" for a class's instances, or else its name."""

    def __init__(self, things: list[Any]) -> None:
        own = [x for x in things if type(x) is FunctionType and not is_installed(x.__globals__)]
        self._read: set[tuple[int, str]] = set()
        #: By owner. Those under None may be anyone's.
        self._changed = defaultdict[str | None, set[str]](set)
        named = {name for x in own for name in x.__code__.co_names}
        for function in own:
            self._read.update((id(holder), name) for holder, name, _ in variables(function))
            name = function.__name__
            called = name in named or name.startswith("__")
            self._note_changes(function, called and not name.endswith("init__"))

    def reads(self, scope: dict[str, Any], name: str) -> bool:
        return (id(scope), name) in self._read

    def changes(self, name: str, *owners: str) -> bool:
        return any(name in self._changed[owner] for owner in (None, *owners))

    def has_state(self, x: Any) -> bool:
        """Whether a method that the code calls changes it. Others may be for the script to call."""
        return any(self._changed[f"{kind.__name__}()"] for kind in type(x).__mro__)

    def _note_changes(self, function: FunctionType, called: bool) -> None:
        kind = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
        special = {"self": f"{kind}()" if called else "?", "cls": kind, "__class__": kind}
        ops, names = ["", "", "", ""], ["", "", "", ""]

        def note(back: int) -> None:
            """The variable that was loaded this many instructions ago is changed in place."""
            if ops[-back] == "LOAD_GLOBAL":
                self._changed[""].add(names[-back])
            elif ops[-back] == "LOAD_ATTR":
                self._changed[special.get(names[-back - 1], names[-back - 1])].add(names[-back])

        for op, argument in instructions(function.__code__):
            name = _name_of(op, argument)
            if op == "STORE_GLOBAL":
                self._changed[""].add(name)
            elif op == "STORE_SUBSCR":
                note(2)
                if names[-3] == "True":  # a flag may be raised through another name
                    self._changed[None].add(names[-1])
            elif op == "STORE_ATTR":
                other = None if names[-2] == "True" else names[-1]
                self._changed[special.get(names[-1], other)].add(name)
            elif op == "LOAD_ATTR" and name in _MUTATORS:
                note(1)
            elif op == "LOAD_ATTR" and ops[-1] == "COPY":  # x.name += 1
                self._changed[special.get(names[-2], names[-2])].add(name)
            elif op == ops[-1] == "COPY":  # x[key] += 1
                note(3)
            ops.append(op)
            names.append(name)


def _name_of(op: str, argument: Any) -> str:
    """Of what an instruction leaves on the stack. A call that is assigned to is `type(self)`."""
    if op == "CALL":
        return "cls"
    return str(argument[-1] if "FAST" in op and type(argument) is tuple else argument)
