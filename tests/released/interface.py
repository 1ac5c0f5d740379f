"""What programs can be written against, as plain data. It describes whichever longattn it finds."""

import ast
import contextlib
import importlib
import inspect
import io
import pkgutil
import re
import runpy
import sys

MODULES = ("", "compat.longformer", "compat.pyraformer", "distributed", "hf", "patterns", "runtime")
LANGUAGE = ("cpu.program", "cpu.vector", "cpu.functions", "cuda.primitives", "cuda.scoring")
COMMANDS = {
    "longattn": ("doctor", "show", "tune"),
    "longattn.compiler": ("kernels", "list", "wheel"),
}


def signatures():
    """Return each public name with its parameters, or with None if it is only read."""
    found = {}
    for module in (importlib.import_module(f"longattn.{name}".rstrip(".")) for name in MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = parameters(value)
            for base in getattr(value, "__mro__", ()):
                for member in vars(base) if _is_ours(base) else ():
                    if not member.startswith("_"):
                        found[f"{path}.{member}"] = parameters(getattr(value, member))
    return found


def parameters(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def breaks(old, new):
    """Return the parameters that make a call which fitted `old` fail or change under `new`."""
    places = {name: at for at, (name, _, _) in enumerate(new)}
    broken = []
    for at, (name, kind, default) in enumerate(old):
        _, new_kind, new_default = new[places[name]] if name in places else (None, None, None)
        in_place = kind in ("KEYWORD_ONLY", "VAR_KEYWORD") or places.get(name) == at
        widened = kind.endswith("_ONLY") and new_kind == "POSITIONAL_OR_KEYWORD"
        if not (in_place and (new_kind == kind or widened) and default in (None, new_default)):
            broken.append(name)
    known = {name for name, _, _ in old}
    required = [name for name, kind, default in new if default is None and "VAR_" not in kind]
    return broken + [name for name in required if name not in known]


def language():
    """Return what the modules for writing kernels define themselves, as `signatures` does."""
    paths = []
    for module in (importlib.import_module(f"longattn.compiler.{name}") for name in LANGUAGE):
        for name in _defined(ast.parse(inspect.getsource(module))):
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            members = dir(value) if inspect.isclass(value) and _is_ours(value) else ()
            paths += [path, *(f"{path}.{x}" for x in members if not x.startswith("_"))]
    return {path: language_parameters(path) for path in paths}


def language_parameters(path):
    """Return those of a function or of one of our classes, without `self`, and otherwise None."""
    value = pkgutil.resolve_name(path)
    if inspect.isfunction(value) or _is_ours(value):
        return [each for each in parameters(value) if each[0] != "self"]
    return None


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("longattn")


def _defined(tree):
    for node in tree.body:
        stored = (x for target in getattr(node, "targets", ()) for x in ast.walk(target))
        names = [x.id for x in stored if isinstance(x, ast.Name)] or [getattr(node, "name", "_")]
        yield from (name for name in names if not name.startswith("_"))


def command_flags(package, command):
    """Return the flags that `python -m package command --help` lists."""
    text, arguments = io.StringIO(), sys.argv
    sys.argv = [package, command, "--help"]
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        runpy.run_module(package, run_name="__main__")
    sys.argv = arguments
    return sorted(set(re.findall(r"(?m)(?:^  |, )(--?[a-z][a-z-]*)", text.getvalue())))


def task_flags(checkout):
    """Return, for each task of `scripts/dev`, its flags and the argument that each one sets."""
    import invoke

    names = runpy.run_path(str(checkout / "tasks.py"))
    tasks = invoke.Collection(*(task for task in names.values() if isinstance(task, invoke.Task)))
    return {
        task.name: {
            flag: task.flags[task.inverse_flags.get(flag, flag)].name
            for flag in sorted(task.flag_names())
        }
        for task in tasks.to_contexts()
    }
