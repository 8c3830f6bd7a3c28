"""Handing a spec's code to processes that we start. It goes over a private pipe, never the wire."""

import io
import logging
import marshal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pickle import PickleBuffer
from types import CodeType, SimpleNamespace
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from pipeline.data.spec import Spec, is_distributed

log = logging.getLogger("pipeline")

_LARGE_BYTES = 2**20


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        from torch.nn import Module
        from torch.nn.utils import parametrize

        if issubclass(type(obj), Module) and parametrize.is_parametrized(obj):
            # Its generated class refuses to be stored, but cloudpickle can make that class anew.
            return object.__new__, (type(obj),), super(type(obj), obj).__getstate__()
        if is_distributed(obj):
            raise TypeError("a DistributedDataParallel cannot leave its process. Use its `module`")
        if _is_learners(obj):  # as a trainer has, whose method builds the environment
            return _StaysWithTheLearner, (type(obj).__name__,)
        if type(obj) is np.memmap:  # which would be copied for each worker
            return np.asarray, (np.asarray(obj),)
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def _is_learners(x: Any) -> bool:
    """A stream, or a buffer that is not shared. By name, as the buffer's import is slow."""
    modules = {kind.__module__ for kind in type(x).__mro__}
    return "pipeline.stream.stream" in modules or (
        "pipeline.replay.buffer" in modules and not x.shared
    )


@dataclass
class _StaysWithTheLearner:
    kind: str = ""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This {self.kind} stays with the learner, so a worker cannot use its {name}. Only a "
            "buffer with shared=True can be passed on."
        )


@contextmanager
def _script_by_value() -> Iterator[None]:
    """Under `multiprocessing` the script has another name, which cloudpickle takes for a module."""
    script = sys.modules["__main__"]
    if script.__name__ in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        yield
        return
    cloudpickle.register_pickle_by_value(script)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(script)


@dataclass(frozen=True)
class Parcel:
    """A spec that stays sealed until its own process opens it, with what a supervisor must know."""

    sealed: bytes
    #: Its large NumPy arrays. Forked processes use them in place, and so share their pages.
    arrays: list[bytearray]
    #: Gymnasium's registry, an entry at a time, so that ids registered at run time exist there too.
    registry: dict[str, bytes]
    #: Users' modules, each with its file and source.
    sources: dict[str, tuple[str, bytes]]
    path: list[str]
    argv: list[str]
    #: The name of torch's default dtype.
    dtype: str
    device: str
    terms: dict[str, Any]
    max_restarts: int
    step_timeout: float | None
    uses_gae: bool

    @classmethod
    @_script_by_value()
    def seal(cls, spec: Spec) -> "Parcel":
        import torch

        from pipeline.launch.imported import Imported
        from pipeline.launch.sources import read_sources
        from pipeline.policy.enrichers import GAE

        try:
            sealed, arrays = _pickled((spec, Imported(spec, _can_pickle)))
        except Exception as error:
            why = ", ".join([str(error), *getattr(error, "__notes__", [])[:4]])
            raise TypeError(
                f"env, policy and enrich are copied to other processes, but this failed: {why}. "
                "Read what you need from such things beforehand, or create them inside the env "
                "callable or the policy's first call."
            ) from error
        dtype = str(torch.get_default_dtype()).removeprefix("torch.")
        registry, limits = _seal_registry(spec.env), (spec.max_restarts, spec.step_timeout)
        uses_gae = any(isinstance(each, GAE) for each in spec.enrichments)
        code, device = (sealed, arrays, registry, read_sources()), spec.policy_device
        return cls(*code, sys.path, sys.argv, dtype, device, spec.terms(), *limits, uses_gae)

    def open(self, warn: bool) -> Spec:
        import gymnasium as gym
        import torch

        from pipeline.launch.sources import Finder

        sys.meta_path.insert(0, finder := Finder(self.sources))
        sys.path += [entry for entry in self.path if entry not in sys.path]
        sys.argv = self.argv  # a module may parse it when imported
        torch.set_default_dtype(getattr(torch, self.dtype))
        for name, entry in self.registry.items():
            try:
                gym.registry[name] = cloudpickle.loads(entry)
            except Exception:  # it matters only if it is used, and then gym.make says so
                log.debug("The environment %s could not be registered here.", name, exc_info=True)
        # Importing an environment's package registers its ids again.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")

        def place(storage: Any, location: str) -> Any:
            """Only workers whose policy_device is a GPU ever touch one."""
            device = "cpu" if location == "cpu" else self.device
            return torch.serialization.default_restore_location(storage, device)

        opened = torch.load(io.BytesIO(self.sealed), place, weights_only=False, buffers=self.arrays)
        spec: Spec = opened[0]
        sources = [source for _, source in self.sources.values()]
        finder.on_import = partial(opened[1].install, sources, warn)
        finder.on_import()
        return spec


def _pickled(code: object) -> tuple[bytes, list[bytearray]]:
    """By `torch.save`, with copies of the large arrays apart."""
    import torch

    file, arrays = io.BytesIO(), []

    def is_small(array: PickleBuffer) -> bool:
        if large := array.raw().nbytes >= _LARGE_BYTES:
            arrays.append(bytearray(array.raw()))
        return not large

    class Pickler(_Pickler):
        def __init__(self, file: io.BytesIO, protocol: int) -> None:
            super().__init__(file, protocol, buffer_callback=is_small)

    torch.save(code, file, SimpleNamespace(__name__="cloudpickle", Pickler=Pickler), 5)
    return file.getvalue(), arrays


def _can_pickle(x: object) -> bool:
    """It skips tensors and arrays, which would take the time."""
    from torch import Tensor

    class Pickler(_Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return 0 if issubclass(type(obj), (Tensor, np.ndarray)) else None

    try:
        Pickler(io.BytesIO()).dump(x)
    except Exception:  # as for TorchScript
        return False
    return True


def _seal_registry(needed: object) -> dict[str, bytes]:
    import gymnasium as gym
    from gymnasium.envs.registration import load_env_creator

    from pipeline.launch.imported import SCRIPT

    sealed = {}
    for name, entry in gym.registry.items():
        try:
            for field in ("entry_point", "vector_entry_point"):
                if str(getattr(entry, field)).partition(":")[0] in SCRIPT:
                    entry = replace(entry, **{field: load_env_creator(getattr(entry, field))})  # type: ignore[arg-type]
            _Pickler(file := io.BytesIO()).dump(entry)
            sealed[name] = file.getvalue()
        except Exception as error:
            if name == needed:
                raise TypeError(f"The registration of {name} cannot be copied: {error}") from error
    return sealed
