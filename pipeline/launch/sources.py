"""Importing users' modules in a worker from the source that the learner had.

Their files may be edited during a run, and their names may lead to other files or to none.
"""

import linecache
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pipeline.policy.references import attributes, users_scopes

#: By module, its file and what was in that.
Files = dict[str, tuple[str, bytes]]
#: The modules whose import is under way in this worker.
importing: list[str] = []
#: By module, what stood for its loaded code when its file was read, and the source.
_read: dict[str, tuple[list[object], bytes]] = {}


def read_sources() -> Files:
    """Each is read again only if this process has reloaded it, as a notebook may."""
    files: Files = {}
    for scope in users_scopes(list(sys.modules)):
        spec: Any = scope.get("__spec__")
        ordinary = type(getattr(spec, "loader", None)) is SourceFileLoader
        if ordinary and attributes(sys.modules.get(spec.name)) is scope:
            loaded, (before, source) = [spec, *_code_in(scope)], _read.get(spec.name, ([], b""))
            with suppress(OSError):
                if not set(map(id, loaded)) <= set(map(id, before)):
                    _read[spec.name] = loaded, (source := Path(spec.origin).read_bytes())
                files[spec.name] = os.path.abspath(spec.origin), source
    return files


def _code_in(scope: dict[str, Any]) -> list[CodeType]:
    own = list(scope.values())
    own += [each for x in own if issubclass(type(x), type) for each in list(vars(x).values())]
    codes = (x.__code__ for x in own if type(x) is FunctionType)
    return [code for code in codes if code.co_filename == scope.get("__file__")]


class Finder:
    """For the start of `sys.meta_path`. It calls `on_import` after each outermost import."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.on_import: Callable[[], None] = lambda: None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.files or target is not None:  # the second is a reload
            return None
        file = self.files[name][0]
        if not os.path.exists(file):  # another machine may have it, and its data, elsewhere
            found = (each.find_spec(name, path) for each in sys.meta_path if each is not self)
            file = next((spec.origin for spec in found if spec and spec.origin), file)
        return spec_from_file_location(name, file, loader=_Loader(name, file, self))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, finder: Finder) -> None:
        super().__init__(name, file)
        self._finder = finder

    def get_code(self, name: str) -> CodeType | None:
        source = self._finder.files[name][1]
        with suppress(OSError):
            if self.get_data(self.path) == source:
                return super().get_code(name)  # which has the cached bytecode
        lines = decode_source(source).splitlines(keepends=True)
        linecache.cache[self.path] = len(source), None, lines, self.path  # for `inspect`
        return self.source_to_code(source, self.path)

    def exec_module(self, module: ModuleType) -> None:
        importing.append(self.name)
        try:
            super().exec_module(module)
        finally:
            importing.remove(self.name)
        if not importing:
            self._finder.on_import()
