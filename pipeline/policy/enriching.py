"""Applying a spec's `enrich` to a chunk, with the same result in any process."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from pipeline.data.chunk import Chunk
from pipeline.data.part import Part
from pipeline.data.schema import Columns, as_array, check_names
from pipeline.data.tree import flatten, show
from pipeline.policy.randomness import Use, seeds
from pipeline.policy.versions import LoadedPolicy


def enrich(loaded: LoadedPolicy, part: Part, seed: int, age: int) -> Columns:
    """The columns that the spec's enrichments add. Each sees, and may replace, the earlier ones."""
    added: Columns = {}
    index = age * loaded.spec.workers + part.worker
    (own_seed,) = seeds(seed, Use.ENRICHING, part.worker, age)
    with loaded.generators.seeded(own_seed), torch.no_grad():
        for function in loaded.enrichments:
            seen = replace(part, columns=part.columns | added) if added else part
            chunk = Chunk([seen], index, part.worker, loaded.version, seed)
            name = f"The enricher {getattr(function, '__name__', type(function).__name__)}"
            result = function(chunk, loaded.policy)
            if not isinstance(result, Mapping):
                raise TypeError(f"{name} returned {type(result).__name__}, not a dict of columns.")
            check_names(result, name)
            for path, value in flatten(dict(result)).items():
                added[path] = as_array(value, path).copy()
                if added[path].shape[:2] != part.cut.shape:
                    raise ValueError(
                        f"{name} returned {show(path)} with shape {added[path].shape}, but it "
                        f"must start with [T, E], which is {part.cut.shape}."
                    )
    return added
