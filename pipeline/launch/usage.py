"""Which variables users' code reads and changes, as far as its bytecode shows."""

from types import FunctionType
from typing import Any

from pipeline.policy.references import instructions, is_installed, variables

_MUTATORS = ("append", "extend", "insert", "pop", "remove", "setdefault", "update")


class Usage:
    def __init__(self, things: list[Any]) -> None:
        own = [x for x in things if type(x) is FunctionType and not is_installed(x.__globals__)]
        self._read: set[tuple[int, str]] = set()
        #: Each name with its owner's: "" for a global, "Name()" for an instance, None for any.
        self._changed: set[tuple[str | None, str]] = set()
        called = {name for x in own for name in x.__code__.co_names} - {"__init__"}
        for function in own:
            self._read.update((id(holder), name) for holder, name, _ in variables(function))
            self._note_changes(function, function.__name__ in called)

    def reads(self, scope: dict[str, Any], name: str) -> bool:
        return (id(scope), name) in self._read

    def changes(self, owners: set[str], name: str) -> bool:
        return any((owner, name) in self._changed for owner in (None, *owners))

    def _note_changes(self, function: FunctionType, called: bool) -> None:
        """A method that nothing here calls may be how the script sets its object up."""
        kind = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
        special = {"self": f"{kind}()" if called else "?", "cls": kind, "__class__": kind}
        code = [(op, _name_of(op, x)) for op, x in instructions(function.__code__)]
        for i, (op, name) in enumerate(code):
            third, second, last = (code[max(0, i - back)][1] for back in (3, 2, 1))
            if op == "STORE_GLOBAL":
                self._changed.add(("", name))
            elif op == "STORE_SUBSCR":
                if third == "True":  # a flag may be raised through another name
                    self._changed.add((None, last))
                if code[i - 2][0] in ("LOAD_GLOBAL", "LOAD_ATTR"):
                    self._changed.add((None, second))
            elif op == "LOAD_ATTR" and name in _MUTATORS:
                self._changed.add((None, last))
            elif op == "STORE_ATTR":
                self._changed.add((special.get(last, None if second == "True" else last), name))
            elif op == "LOAD_ATTR" and code[i - 1][0] == "COPY":  # as in +=
                self._changed.add((special.get(second, second), name))


def _name_of(op: str, argument: Any) -> str:
    """Of what an instruction leaves on the stack. A call that is assigned to is `type(self)`."""
    if op == "CALL":
        return "cls"
    return str(argument[-1] if "FAST" in op and type(argument) is tuple else argument)
