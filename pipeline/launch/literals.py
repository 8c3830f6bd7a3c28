"""The values that source code spells out for a name."""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any


def is_given(name: str, text: str, sources: list[bytes]) -> bool:
    """Whether they give it this: as a variable, an attribute, a key, an argument or a default."""
    given = [x for source in sources if name.encode() in source for x in _index(source)[name]]
    return None not in given and text in (ast.unparse(x) for x in given if x)


def is_appended_to(name: str, sources: list[bytes]) -> bool:
    pattern = rf"\b{re.escape(name)}(\.append|\.extend|\.insert| \+=)".encode()
    return any(re.search(pattern, source) for source in sources if name.encode() in source)


@cache
def _index(source: bytes) -> dict[Any, list[ast.AST | None]]:
    """By name. None says that the import sets it under a condition, which may hold only here."""
    with warnings.catch_warnings(action="ignore"):  # its import has given them
        module = ast.parse(source)
    index = defaultdict[Any, list[ast.AST | None]](list)
    for key, x in (each for node in ast.walk(module) for each in _bindings(node)):
        field = isinstance(x, ast.Call) and ast.unparse(x.func).lower().endswith("field")
        index[_name(key)] += ast.walk(x) if field else [x] if x else []
    for branch in module.body:
        if isinstance(branch, (ast.If, ast.Try)) and "__main__" not in ast.dump(branch):
            for key, _ in (each for node in ast.walk(branch) for each in _bindings(node)):
                index[getattr(key, "id", None)].append(None)
    return index


def _name(key: ast.AST | None) -> Any:
    fields = (getattr(key, field, None) for field in ("id", "attr", "arg", "value"))
    return next((str(x) for x in fields if isinstance(x, (str, int))), None)


def _bindings(node: ast.AST) -> Iterable[tuple[Any, Any]]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=keys)], value=ast.Tuple(elts=values)):
            return zip(keys, values, strict=False)
        case ast.Assign():
            return [(target, node.value) for target in node.targets]
        case ast.AnnAssign():
            return [(node.target, node.value)]
        case ast.keyword():
            return [(node, node.value)]
        case ast.Dict():
            return zip(node.keys, node.values, strict=True)
        case ast.arguments():
            return zip(node.args[::-1], node.defaults[::-1], strict=False)
    return ()
