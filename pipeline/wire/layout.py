"""Columns as bytes: one after another, in C order, each padded to a multiple of 8 bytes."""

import math
from functools import lru_cache

import numpy as np

from pipeline.data.blocks import BYTE, SMALLEST_KEPT, empty
from pipeline.data.errors import BadMessage
from pipeline.data.schema import DTYPE_NAMES, DTYPES, Columns, Leaf, Schema
from pipeline.data.tree import Path, is_tree, rename, show
from pipeline.wire.codec import MAX_CHUNK_BYTES, MAX_NESTING, Body, Frame, check_size
from pipeline.wire.messages import Answer, Layout

_PADDING = bytes(8)
_REQUIRED = {
    "reward": "float32",
    "terminated": "bool",
    "truncated": "bool",
    "valid": "bool",
    "cut": "bool",
}


def pack(columns: Columns) -> tuple[Layout, Body]:
    """A large column is a frame of its own, and no copy, so it must not change afterwards."""
    layout, body = [], []
    pieces: list[Frame] = []
    for path, array in columns.items():
        layout.append((path, DTYPE_NAMES[array.dtype], array.shape))
        pieces += [np.ascontiguousarray(array), _PADDING[: -array.nbytes % 8]]
        if array.nbytes >= SMALLEST_KEPT:
            *small, large, padding = pieces
            body += [b"".join(small), np.frombuffer(large, np.uint8)]
            pieces = [padding]
    size_of(described := tuple(layout))
    return described, [*body, b"".join(pieces)]


def join(body: Body) -> np.ndarray:
    """A copy, because received frames are not aligned."""
    pieces = [np.frombuffer(frame, np.uint8) for frame in body or [b""]]
    return np.concatenate(pieces, out=empty((sum(map(len, pieces)),), BYTE))


def allocate(layout: Layout) -> Columns:
    return {path: empty(shape, dtype) for path, shape, dtype, _ in _places(layout)[0]}


def views(layout: Layout, memory: np.ndarray) -> Columns:
    """The columns that `layout` places in `memory`. Of two with one name, the later counts."""
    data, (places, _) = memory.data, _places(layout)
    return {path: np.ndarray(shape, dtype, data, start) for path, shape, dtype, start in places}


def size_of(layout: Layout) -> int:
    """The bytes that these columns take. Raises `BadMessage` if they are impossible."""
    return _places(layout)[1]


@lru_cache(maxsize=256)
def _places(layout: Layout) -> tuple[list[tuple[Path, tuple[int, ...], np.dtype, int]], int]:
    """Each column with its start, and where the last ends."""
    places, end = [], 0
    for path, dtype, shape in layout:
        if dtype not in DTYPES or not 0 < len(path) <= MAX_NESTING or len(shape) > MAX_NESTING:
            raise BadMessage(f"The column {path!r:.80} has an impossible path, dtype or shape.")
        check_size(f"The column {path!r:.80}", math.prod(filter(None, shape)), MAX_CHUNK_BYTES)
        places.append((path, shape, DTYPES[dtype], end))
        size = math.prod(shape) * DTYPES[dtype].itemsize
        end += size + -size % 8
    check_size("A chunk", end, MAX_CHUNK_BYTES)
    return places, end


def check_fit(layout: Layout, size: int) -> None:
    if size != (needed := size_of(layout)):
        raise BadMessage(f"A body has {size:,} bytes, but its columns need {needed:,}.")


def full_layout(answer: Answer) -> Layout:
    """All of a chunk's columns, whether in shared memory or in the body."""
    return answer.shared.layout + answer.layout if answer.shared else answer.layout


@lru_cache(maxsize=256)
def chunk_schema(layout: Layout, horizon: int | None, frame_stack: int | None) -> Schema:
    """The rows of a chunk with this layout. Raises `BadMessage` if it is not a chunk's.

    `horizon` is None for an evaluation, which has any length and may hold only rewards and flags.
    """
    size_of(layout)
    columns = {path: (dtype, shape) for path, dtype, shape in layout}
    rows = columns.get(("reward",), ("", ()))[1]
    if len(rows) != 2 or 0 in rows or horizon not in (None, rows[0]):
        raise BadMessage(f"reward has shape {rows}, but must be [{horizon or 'T'}, E].")
    for name, dtype in _REQUIRED.items():
        if columns.get((name,)) != (dtype, rows):
            raise BadMessage(f"A chunk needs a column {name} of {dtype}{list(rows)}.")
    if not is_tree(columns) or any(path[0] == "next_obs" for path in columns):
        raise BadMessage("The paths of a chunk's columns do not form its tree.")

    schema, finals = {}, {}
    leading = {"obs": (rows[0] + (frame_stack or 1), rows[1])}
    for path, (dtype, shape) in columns.items():
        expected = leading.get(str(path[0]), rows)
        if path[0] == "final_obs" and shape:
            finals[rename(path, "obs")] = Leaf(DTYPES[dtype], shape[1:])
        elif shape[:2] == expected:
            schema[path] = Leaf(DTYPES[dtype], shape[2:])
        else:
            raise BadMessage(f"{show(path)!r:.80} has shape {shape}, but must start {expected}.")
    if horizon is not None and not {"obs", "action"} <= {path[0] for path in schema}:
        raise BadMessage("A chunk needs obs and action.")
    if finals != {path: leaf for path, leaf in schema.items() if path[0] == "obs"}:
        raise BadMessage("The rows of final_obs must be like those of obs.")
    return schema
