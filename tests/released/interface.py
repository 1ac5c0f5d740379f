"""What programs can be written against, as plain data. It describes whichever longattn it finds."""

import contextlib
import importlib
import inspect
import io
import re
import runpy
import sys

MODULES = ("", "compat.longformer", "compat.pyraformer", "distributed", "hf", "patterns", "runtime")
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
                for member in vars(base) if base.__module__.startswith("longattn") else ():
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
