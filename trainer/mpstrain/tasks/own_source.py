"""Imports the user's own modules from the copies that a run holds, and copies those that it does not hold yet.

A module is the user's own if it belongs to the task's package, or lies outside Python's library and site-packages.
"""

import ast
import contextlib
import linecache
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Module(NamedTuple):
    # A stored module keeps its place, even if no file is there now, since it may look for data beside itself.
    path: Path
    source: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    def constants(self) -> list[object]:
        return [node.value for node in _imports_and_constants(self.source) if isinstance(node, ast.Constant)]


def is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(_STANDARD_LIBRARY)


class OwnSource:
    """Is a finder on `sys.meta_path`, just before the one that searches the folders."""

    def __init__(self, package: str | None, stored: dict[str, Module]) -> None:
        self._package, self.modules = package, stored
        self._followed: set[str] = set()

    def install(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, OwnSource)]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        found = None if name in self.modules else self._find_on_disk(name, name, path)
        if module := self.modules.get(name):
            return spec_from_file_location(name, module.path, loader=_Loader(name, module))
        if found is None and any(other.startswith(f"{name}.") for other in self.modules):
            # It was a folder with no __init__.py.
            return ModuleSpec(name, None, is_package=True)
        return found

    def follow_imports(self) -> None:
        """Notes the modules that are imported inside functions too, without running them."""
        while waiting := self.modules.keys() - self._followed:
            self._followed |= waiting
            for imported in {imported for name in waiting for imported in _imports(name, self.modules[name])}:
                self._look_for(imported)

    def _look_for(self, dotted: str) -> None:
        parts, folders = dotted.split("."), None
        for depth, part in enumerate(parts, 1):
            name = ".".join(parts[:depth])
            found = None if name in self.modules else self._find_on_disk(name, part, folders)
            if module := self.modules.get(name):
                folders = [str(module.path.parent)] if module.is_package else []
            else:
                folders = list(found.submodule_search_locations or ()) if found and not found.origin else []
            if not folders:
                return

    def _find_on_disk(self, name: str, sought: str, path: Sequence[str] | None) -> ModuleSpec | None:
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        found = next(filter(None, (finder.find_spec(sought, path, None) for finder in later)), None)
        if found and found.origin and type(found.loader) is SourceFileLoader:
            file, top = Path(found.origin), name.partition(".")[0]
            if top != "mpstrain" and (top == self._package or not is_installed(file)):
                self.modules[name] = Module(file, file.read_bytes())
        return found


class _Loader(SourceFileLoader):
    def __init__(self, name: str, module: Module) -> None:
        super().__init__(name, str(module.path))
        self._source = module.source

    def get_code(self, fullname: str) -> CodeType:
        code = compile(self._source, self.path, "exec", dont_inherit=True)
        # Tracebacks and the compilers of kernels read a function's text from here. With no date, it never expires.
        lines = decode_source(self._source).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._source), None, lines, self.path
        return code


@cache
def _imports_and_constants(source: bytes) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):
        kinds = ast.Import | ast.ImportFrom | ast.Constant
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]
    return []


def _imports(name: str, module: Module) -> Iterator[str]:
    package = name if module.is_package else name.rpartition(".")[0]
    for node in _imports_and_constants(module.source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)
