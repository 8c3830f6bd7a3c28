"""Nested dicts and tuples as flat columns, each named by its path.

`{"obs": {"camera": a, "joints": (b, c)}}` has the columns `("obs", "camera")`,
`("obs", "joints", 0)` and `("obs", "joints", 1)`. A string is a dict's key and an integer a tuple's
position, so the paths alone describe the tree, on the wire and in files, without pickle.
"""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

Path = tuple[str | int, ...]


def flatten(tree: Any, path: Path = ()) -> dict[Path, Any]:
    """The leaves of `tree`, by path. A list is a leaf, as it is to NumPy."""
    if isinstance(tree, tuple):
        children: Any = enumerate(tree)
    elif isinstance(tree, dict):
        children = tree.items()
        for key in tree:
            if not isinstance(key, str):
                raise TypeError(f"{show(path)} has the key {key!r}, but keys must be strings.")
    else:
        return {path: tree}
    leaves = {}
    for key, child in children:
        if isinstance(child, (tuple, dict)):
            leaves.update(flatten(child, (*path, key)))
        else:
            leaves[(*path, key)] = child
    return leaves


def unflatten(leaves: Mapping[Path, Any], depth: int = 0) -> Any:
    """The tree with these leaves, leaving out the first `depth` keys of every path."""
    children: dict[Any, Any] = {}
    branches: dict[Any, dict[Path, Any]] = {}
    for path, leaf in leaves.items():
        if len(path) == depth + 1:
            children[path[depth]] = leaf
        elif len(path) == depth:
            return leaf
        else:
            children[path[depth]] = None  # keeps its place
            branches.setdefault(path[depth], {})[path] = leaf
    for key, branch in branches.items():
        children[key] = unflatten(branch, depth + 1)
    return tuple(children[i] for i in range(len(children))) if 0 in children else children


def unzip(tree: Any, cut: Callable[[Any], Any]) -> Any:
    """A tree of each leaf's first piece, one of their second, and so on. `cut` gives the pieces."""
    if isinstance(tree, dict):
        return [dict(zip(tree, each, strict=False)) for each in unzip(tuple(tree.values()), cut)]
    if isinstance(tree, tuple):
        return list(zip(*[unzip(child, cut) for child in tree], strict=False))
    return cut(tree)


def named_like(model: Any, tree: Any) -> Any:
    """`tree` with the named tuples that `model`, of the same structure, has."""
    if isinstance(tree, dict):
        return {key: named_like(model[key], child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return getattr(model, "_make", tuple)(map(named_like, model, tree))
    return tree


def is_tree(paths: Collection[Path]) -> bool:
    """Whether these paths, which came from outside, are the leaves of a dict."""
    try:
        tree = unflatten(dict.fromkeys(paths))
        return isinstance(tree, dict) and flatten(tree).keys() == set(paths)
    except (KeyError, TypeError):
        return False


def rename(path: Path, root: str) -> Path:
    """The same leaf in another tree: `("obs", "camera")` in "next_obs"."""
    return (root,) + path[1:]  # noqa: RUF005 (twice as fast)


def show(path: Path) -> str:
    """A path as users would type it: `obs["joints"][0]`."""
    keys = "".join(f"[{json.dumps(key, ensure_ascii=False)}]" for key in path[1:])
    return f"{path[0]}{keys}" if path else "the value"
