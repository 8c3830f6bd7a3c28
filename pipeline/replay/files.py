"""Saved buffers: a zip of one JSON header and raw arrays, as docs/replay.md describes.

Bulk columns are streamed in pieces, both ways. Nothing in a file is trusted: zip's checksums catch
damage, and every size and index is checked before it is used.
"""

import math
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from pipeline.data.checks import whole
from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID
from pipeline.data.schema import Leaf, Schema
from pipeline.data.spec import MAX_FRAME_STACK
from pipeline.data.tree import Path as ColumnPath
from pipeline.data.tree import is_tree
from pipeline.replay.drafts import replacing
from pipeline.replay.form import Form
from pipeline.replay.links import FRAMES
from pipeline.replay.priorities import Prioritized
from pipeline.replay.store import Store
from pipeline.replay.tables import row_bytes

FORMAT, VERSION = "pipeline replay", 1
_PIECE_BYTES = 2**24
_MAX_HEADER_BYTES = 2**22
_ROW_FIELDS = {"reward": "<f4", "frame": "<i4", "ahead": "<i4", "terminated": "?", "truncated": "?"}
_DAMAGE = (
    *(zipfile.BadZipFile, msgspec.DecodeError, ValueError, TypeError, LookupError),
    *(EOFError, OverflowError, NotImplementedError, RecursionError),
)
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**47)]


class _Shard(msgspec.Struct):
    first: _Count
    rows: _Count
    frames: _Count
    largest_priority: float


class _Stamp(msgspec.Struct):
    format: str
    version: int


class _Header(_Stamp):
    kind: str
    options: dict[str, Any]
    random_state: tuple[str, str, int, int]
    form: Form | None
    shards: list[_Shard]


def save(path: str | os.PathLike[str], kind: str, options: dict[str, Any], store: Store) -> None:
    state = store.rng.bit_generator.state
    words = hex(state["state"]["state"]), hex(state["state"]["inc"])
    random_state = (*words, state["has_uint32"], state["uinteger"])
    options = options | {"priority": options["priority"] and asdict(options["priority"])}
    form = None if store.schema is None else Form.of(store.schema, store.frame_stack)
    with replacing(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        shards = list(_write_shards(archive, store)) if form else []
        header = _Header(FORMAT, VERSION, kind, options, random_state, form, shards)
        archive.writestr(zipfile.ZipInfo("header.json"), msgspec.json.encode(header))


def _write_shards(archive: zipfile.ZipFile, store: Store) -> Iterator[_Shard]:
    """Each shard's frames are numbered from 0."""

    def write(name: str, pieces: Iterable[np.ndarray]) -> None:
        with archive.open(f"{shard}/{name}", "w", force_zip64=True) as member:
            for piece in pieces:
                member.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)

    renumbered = np.full(store.counters[FRAMES], -1, np.int32)
    for shard, used in enumerate(_frames_by_shard(store)):
        slots, renumbered[used] = store.shards.live_slots(shard), np.arange(len(used))
        for field, dtype in _ROW_FIELDS.items():
            values = store.rows[field][slots]
            write(field, [(renumbered[values] if field == "frame" else values).astype(dtype)])
        earlier = renumbered[store.frames["earlier"][used]]
        write("earlier", [np.where(earlier < 0, renumbered[used], earlier).astype("<i4")])
        renumbered[used] = -1
        if store.tree:
            write("priority", [store.tree.values[slots].astype("<f8")])
        for name, path, pieces in _bulk(store, slots, used):
            write(name, (store.read(rows, [path])[path] for rows in pieces))
        largest = store.tree.largest if store.tree else 1.0
        yield _Shard(store.shards.first[shard], len(slots), len(used), largest)


def _frames_by_shard(store: Store) -> list[np.ndarray]:
    """Those that its rows' walks visit, in order."""
    count = store.shards.count
    owners = np.full(store.counters[FRAMES], count, np.uint16)
    for shard in range(count):
        frames = store.rows["frame"][store.shards.live_slots(shard)]
        for _ in range(store.depth + 1):
            owners[frames], frames = shard, store.frames["earlier"][frames]
    ends = np.bincount(owners, minlength=count).cumsum()
    return np.split(owners.argsort(kind="stable"), ends)[:count]


def _bulk(
    store: Store, slots: np.ndarray, frames: np.ndarray
) -> Iterator[tuple[str, ColumnPath, list[np.ndarray]]]:
    """Each bulk column's name in the file, its path, and its rows in pieces."""
    assert store.schema is not None
    for i, (path, size) in enumerate(row_bytes(store.schema).items()):
        if path[0] == "obs" or path in store.column_paths:
            rows = frames if path[0] == "obs" else slots
            step = max(1, _PIECE_BYTES // max(1, size))
            yield f"column{i}", path, [rows[k : k + step] for k in range(0, len(rows), step)]


class Saved:
    """An open file whose header has been checked."""

    def __init__(self, archive: zipfile.ZipFile, kind: str) -> None:
        self._archive, self._header = archive, _read_header(archive, kind)
        options, form = self._header.options, self._header.form
        #: The arguments that build an empty buffer like the saved one.
        self.options: dict[str, Any] = options | {
            "priority": options["priority"] and Prioritized(**options["priority"])
        }
        self.schema = _checked(form) if form else None
        self.frame_stack = form.frame_stack if form else None

    def restore(self, store: Store) -> None:
        state, inc, has_uint32, uinteger = self._header.random_state
        store.rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": int(state, 16), "inc": int(inc, 16)},
            "has_uint32": has_uint32,
            "uinteger": uinteger,
        }
        if self.schema:
            for i, shard in zip(range(store.shards.count), self._header.shards, strict=True):
                _read_shard(self._archive, i, store, shard)
            store.rebuild()


@contextmanager
def opened(path: str | os.PathLike[str], kind: str) -> Iterator[Saved]:
    """Whatever a damaged file makes the block raise becomes one clear `ValueError`."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_members(archive.infolist(), os.fstat(file.fileno()).st_size)
                yield Saved(archive, kind)
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is not a whole replay file that this release can load: {error}"
            ) from None


def _check_members(members: list[zipfile.ZipInfo], length: int) -> None:
    if any(m.compress_type or m.compress_size != m.file_size or m.flag_bits & 1 for m in members):
        raise ValueError("it is compressed, encrypted or damaged")
    inside = all(0 <= m.header_offset < length for m in members)
    if not inside or sum(m.file_size for m in members) > length:
        raise ValueError("it is cut short or damaged")


def _read_header(archive: zipfile.ZipFile, kind: str) -> _Header:
    if archive.getinfo("header.json").file_size > _MAX_HEADER_BYTES:
        raise ValueError("its header is too large")
    text = archive.read("header.json")
    stamp = msgspec.json.decode(text, type=_Stamp)
    if (stamp.format, stamp.version) != (FORMAT, VERSION):
        raise ValueError(
            f"it is {stamp.format!r:.40} version {stamp.version}, not {FORMAT!r} version {VERSION}"
        )
    header = msgspec.json.decode(text, type=_Header)
    if header.kind != kind:
        raise ValueError(f"it holds a {header.kind!r:.40}, not a {kind!r}; call that class's load")
    return header


def _checked(form: Form) -> Schema:
    schema, flag = form.schema(), Leaf(np.dtype(np.bool_), ())
    fixed = {REWARD: Leaf(np.dtype(np.float32), ()), TERMINATED: flag, TRUNCATED: flag, VALID: flag}
    sizes = [n for leaf in schema.values() for n in leaf.shape]
    if form.frame_stack is not None:
        whole("frame_stack", form.frame_stack, 1, MAX_FRAME_STACK)
    if not is_tree(schema) or not fixed.items() <= schema.items() or min(sizes, default=0) < 0:
        raise ValueError("its columns are not those of a buffer")
    return schema


def _read_shard(archive: zipfile.ZipFile, number: int, store: Store, shard: _Shard) -> None:
    def read(name: str, dtype: Any, shapes: list[tuple[int, ...]]) -> Iterator[np.ndarray]:
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape in shapes]
        if archive.getinfo(f"{number}/{name}").file_size != sum(sizes):
            raise ValueError(f"its array {name} has the wrong length")
        with archive.open(f"{number}/{name}") as member:
            for shape, size in zip(shapes, sizes, strict=True):
                yield np.frombuffer(bytearray(member.read(size)), dtype).reshape(shape)

    taken = int(store.counters[FRAMES])
    if shard.rows > store.shards.size[number] or taken + shard.frames > len(store.frames):
        raise ValueError("it has more rows than its capacity")
    (earlier,) = read("earlier", "<i4", [(shard.frames,)])
    fields = {name: next(read(name, dtype, [(shard.rows,)])) for name, dtype in _ROW_FIELDS.items()}
    for values, limit in (
        (earlier, shard.frames),
        (fields["frame"], shard.frames),
        (fields["ahead"], shard.rows),
    ):
        if len(values) and not 0 <= values.min() <= values.max() < limit:
            raise ValueError("its rows are linked to rows that it does not have")
    store.shards.first[number], store.shards.end[number] = shard.first, shard.first + shard.rows
    slots = store.shards.live_slots(number)
    frames, store.counters[FRAMES] = taken + np.arange(shard.frames), taken + shard.frames
    for name, values in fields.items():
        store.rows[name][slots] = frames[values] if name == "frame" else values
    store.frames["earlier"][frames] = frames[earlier]
    if store.priority and store.tree:
        (priorities,) = read("priority", "<f8", [(shard.rows,)])
        priorities = store.priority.checked(np.append(priorities, shard.largest_priority))
        store.tree.values[slots], store.tree.record[0] = priorities[:-1], priorities[-1]

    assert store.schema is not None
    for name, path, pieces in _bulk(store, slots, frames):
        dtype, shape = store.schema[path]
        arrays = read(name, dtype, [(len(rows), *shape) for rows in pieces])
        for rows, values in zip(pieces, arrays, strict=True):
            store.table.write(np.column_stack([rows, np.arange(len(rows))]), {path: values})
