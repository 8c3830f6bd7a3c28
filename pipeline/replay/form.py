"""A store's columns as plain values, for shared memory and for files."""

from dataclasses import dataclass

from pipeline.data.schema import DTYPE_NAMES, DTYPES, Leaf, Schema
from pipeline.data.tree import Path


@dataclass(frozen=True)
class Form:
    columns: tuple[tuple[Path, str, tuple[int, ...]], ...]
    frame_stack: int | None

    @classmethod
    def of(cls, schema: Schema, frame_stack: int | None) -> "Form":
        return cls(
            tuple((p, DTYPE_NAMES[x.dtype], x.shape) for p, x in schema.items()), frame_stack
        )

    def schema(self) -> Schema:
        return {path: Leaf(DTYPES[dtype], shape) for path, dtype, shape in self.columns}
