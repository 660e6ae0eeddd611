"""Makes some of a library's own imports lazy, for libraries that import far more than Pulse uses."""

import sys
from collections.abc import Collection, Sequence
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import override


@cache
def defer_imports(library: str, *packages: str) -> None:
    """Make `library` import `packages` lazily. It applies to those of its modules that are not loaded yet."""
    sys.meta_path.insert(0, _DeferringFinder(library, _PackageSet(packages)))


class _PackageSet:
    """Contains the packages and all of their submodules."""

    def __init__(self, packages: Collection[str]) -> None:
        self._packages = packages

    def __contains__(self, module_name: str) -> bool:
        return module_name.partition(".")[0] in self._packages


class _DeferringLoader(SourceFileLoader):
    lazy_modules: _PackageSet

    @override
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = self.lazy_modules  # see PEP 810
        super().exec_module(module)


class _DeferringFinder(MetaPathFinder):
    def __init__(self, library: str, lazy_modules: _PackageSet) -> None:
        self._library, self._lazy_modules = library, lazy_modules

    @override
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != self._library:
            return None
        spec = PathFinder.find_spec(fullname, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = loader = _DeferringLoader(fullname, spec.loader.path)
            loader.lazy_modules = self._lazy_modules
        return spec
