"""Finds a kernel's generator, and every source file that it depends on."""

import ast
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from longattn._spec import user_files
from longattn.compiler.build.cache import sha256
from longattn.compiler.build.errors import BuildError

PACKAGE = Path(__file__).resolve().parents[2]
#: A pin enters a key by its value, so that moving one rebuilds only what that tool made.
_PINS = PACKAGE / "compiler" / "pins.py"
#: Stands as the generator of every kernel that a user's `kernels()` returns.
OF_FUNCTIONS = "longattn.compiler.build.primfunc.files:generator"


def load_generator(reference: str) -> Callable[..., Any]:
    """Import "longattn.some.module:function" or "some/file.py:function"."""
    module, _, function = reference.rpartition(":")
    if not module.endswith(".py"):
        return getattr(importlib.import_module(module), function)
    return user_files.load(Path(module))[function]


def neighbours(path: Path) -> tuple[Path, ...]:
    """Return a user's file that has just been loaded, and their other files that it may import."""
    found: set[Path] = set()
    pending = [path, *user_files.imported()]
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            roots = [path.parent, *map(Path, sys.path)]
            for name in _imported_names(file, file.read_bytes()):
                level = len(name) - len(name.lstrip("."))
                folders = list(file.parents)[level - 1 : level] if level else roots
                files = (x for folder in folders for x in _files(folder, name[level:].split(".")))
                pending += [each.resolve() for each in files if user_files.is_users(each)]
    return tuple(sorted(found))


def _files(folder: Path, parts: list[str]) -> Iterator[Path]:
    """Yield the files that an import of a dotted name would run."""
    for part in filter(None, parts):
        folder /= part
        yield from filter(Path.is_file, (folder.with_suffix(".py"), folder / "__init__.py"))


def fingerprint(modules: Iterable[str]) -> list[str]:
    """Digest modules (or .py files), and all of longattn that they import, without running them."""
    pending = [_source_file(module) for module in modules]
    digests: dict[Path, str] = {}
    while pending:
        path = pending.pop()
        if path not in digests and path != _PINS:
            source = path.read_bytes()
            digests[path] = sha256(source)
            pending += filter(None, map(_find, _imported_names(path, source)))
    return sorted(digests.values())


def _source_file(module: str) -> Path:
    path = Path(module) if module.endswith(".py") else _find(module)
    if path is None or not path.is_file():
        raise BuildError(f"A generator must be in a module of longattn or a .py file: {module!r}.")
    return path.resolve()


def _find(module: str) -> Path | None:
    """Return the file of one of longattn's modules."""
    package, *parts = module.split(".")
    if package != PACKAGE.name or not parts:
        return None
    base = PACKAGE.joinpath(*parts)
    return next((p for p in (base.with_suffix(".py"), base / "__init__.py") if p.is_file()), None)


@functools.cache
def _imported_names(path: Path, source: bytes) -> tuple[str, ...]:
    try:
        tree = ast.parse(source, str(path))
    except SyntaxError as error:
        raise BuildError(f"{path}, line {error.lineno}: {error.msg}.") from error
    return tuple(name for node in ast.walk(tree) for name in _names(node, path))


def _names(node: ast.AST, path: Path) -> Iterator[str]:
    """Yield whatever may be a module in an import statement."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = node.module or ""
        if node.level and path.is_relative_to(PACKAGE):
            package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
            base = importlib.util.resolve_name("." * node.level + base, package)
        else:
            base = "." * node.level + base
        yield base
        yield from (f"{base}{'.' * bool(base.strip('.'))}{alias.name}" for alias in node.names)
