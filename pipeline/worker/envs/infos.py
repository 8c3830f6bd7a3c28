"""The entries of each step's `info` that become columns."""

import logging
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np

from pipeline.data.part import TERMINATED, TRUNCATED, Part
from pipeline.data.schema import Columns, Leaf, as_array, assignable, conform
from pipeline.data.tree import show
from pipeline.policy.context import context

log = logging.getLogger("pipeline")

_ALIKE = 0.8


class Infos:
    def __init__(self, defaults: Mapping[str, Any], width: int) -> None:
        self._defaults = {key: as_array(default, (key,)) for key, default in defaults.items()}
        leaves = {key: Leaf(x.dtype, x.shape) for key, x in self._defaults.items()}
        self._leaves = [(key, leaf, assignable(leaf)) for key, leaf in leaves.items()]
        self._width = width
        #: Every key given, until `check_spelling`. One worker's training does that for all.
        checks = not (context().worker or context().evaluating)
        self._seen: set[Any] | None = set() if checks else None

    def blank(self) -> Columns:
        return {(key,): np.repeat(x[None], self._width, 0) for key, x in self._defaults.items()}

    def put(self, batch: Columns, e: int, info: Mapping[str, Any]) -> None:
        if self._seen is not None:
            self._seen.update(info)
        for key, leaf, fitting in self._leaves:
            if key in info:
                if type(x := info[key]) not in fitting:
                    x = conform(x, leaf, ("info", key), "its default")
                try:
                    batch[(key,)][e] = x
                except OverflowError:
                    name, dtype = show(("info", key)), leaf.dtype
                    raise ValueError(f"{name} holds {x}, but its default says {dtype}.") from None

    def of_vector(self, info: Mapping[str, Any], ended: np.ndarray) -> Columns:
        """Where an episode `ended` and was reset in this step, its info is in `final_info`."""
        batch, everywhere = self.blank(), np.ones(self._width, np.bool_)
        for source, rows in ((info, ~ended), (info.get("final_info", {}), ended)):
            if self._seen is not None:
                self._seen.update(source)
            for key, default in self._defaults.items():
                if key in source and (given := rows & source.get(f"_{key}", everywhere)).any():
                    values = source[key][given]
                    values = values.tolist() if values.dtype == object else values
                    like = Leaf(default.dtype, (len(values), *default.shape))
                    batch[(key,)][given] = conform(values, like, ("info", key), "its default")
        return batch

    def check_spelling(self, part: Part) -> None:
        """Once, after the first episode. A key may just be rare, so this is only a warning."""
        if self._seen is None or not (part.columns[TERMINATED] | part.columns[TRUNCATED]).any():
            return
        others = sorted(map(str, self._seen - self._defaults.keys()))
        for key in self._defaults.keys() - self._seen:
            for near in get_close_matches(key, others, 1, _ALIKE):
                if re.sub(r"\d+", "", key) != re.sub(r"\d+", "", near):  # as in room_1 and room_2
                    log.warning("No step's info has had %r yet. Did you mean %r?", key, near)
        self._seen = None
