"""Derive classes from those of transformers, whose own modules stay untouched."""

import functools
import importlib
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
import transformers


@functools.cache
def derived(original: type, family: str) -> type | None:
    """Return `original` with the methods that `longattn.hf.<family>.methods` gives it, if any.

    It keeps its name, by which transformers finds the modules that it must not split.
    """
    methods = importlib.import_module(f"longattn.hf.{family}").methods(original)
    if not methods:
        return None

    def reduce(self: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new, (original, family), self.__getstate__()

    members = {"__module__": original.__module__, "__reduce_ex__": reduce, "_on_longattn": True}
    return type(original.__name__, (original,), members | methods)


def _new(original: type, family: str) -> object:
    """Pickles of patched models refer to this function by name."""
    return object.__new__(derived(original, family) or original)


def with_helpers(function: Any, helpers: dict[str, Any]) -> Any:
    """Return a copy of `function`, decorators included, in which some globals mean `helpers`."""
    closure, scope = function.__closure__, function.__globals__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in closure or ()):
            raise _other_release(function, "a plain decorator")
        changed = CellType(with_helpers(inner, helpers))
        closure = tuple(changed if cell.cell_contents is inner else cell for cell in closure)
    else:
        for name in helpers:
            if name not in function.__code__.co_names:
                raise _other_release(function, name)
        # Given a `__name__`, torch.compile would read that module's globals.
        scope = {name: x for name, x in scope.items() if name != "__name__"} | helpers
    copy: Any = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    return copy


def _other_release(function: Any, what: str) -> ImportError:
    return ImportError(
        f"patch expects {function.__qualname__} to use {what}, and in transformers "
        f"{transformers.__version__} it does not. Install transformers 5.27."
    )


def check_own_forward(module: torch.nn.Module) -> None:
    """`device_map` and offloading wrap the class's forward, and keep it as `_old_forward`."""
    if "forward" not in vars(module):
        return
    if getattr(vars(module).get("_old_forward"), "__func__", None) is not type(module).forward:
        raise ValueError(
            f"patch cannot change a {type(module).__name__} whose forward has been replaced. "
            "Call patch before whatever replaces it."
        )


def change_class(module: torch.nn.Module, new_class: type[torch.nn.Module]) -> None:
    module.__class__ = new_class
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = MethodType(new_class.forward, module)


def subclass_error(subclass: type) -> TypeError:
    return TypeError(
        "patch replaces only transformers' own self-attention classes; got the subclass "
        f"{subclass.__name__}, whose changes would be lost. Call longattn.attention in it instead."
    )


def unless_weights_are_wanted(original: Any, forward: Any) -> Any:
    """Return `forward`, with stock's for `output_attentions=True`: no name leads back to that."""
    from transformers.utils.output_capturing import _active_collector  # It has read the config.

    def either(self: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        collected = None if torch.compiler.is_compiling() else _active_collector.get()
        if collected is not None:  # A checkpoint's second pass has none, and must go the same way.
            vars(self)["_is_recorded"] = "attentions" in collected
        wanted = options.get("output_attentions") or getattr(self, "_is_recorded", False)
        return (original.forward if wanted else forward)(self, *arguments, **options)

    return either
