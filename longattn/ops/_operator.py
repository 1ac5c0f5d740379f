"""Defines an operator with all that torch asks of one, and a short way around it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_map

from longattn.ops import _flops, _sharding
from longattn.ops._autocast import autocast
from longattn.ops._dispatch import refuse_tangents, way_down

_library = torch.library.Library("longattn", "FRAGMENT")
#: The last is the device on which tests simulate CUDA.
_AUTOCAST_DEVICES = "CPU", "CUDA", "PrivateUse1"
_AUTOCAST_KEYS = [getattr(torch.DispatchKey, f"Autocast{name}") for name in _AUTOCAST_DEVICES]


class Operator:
    """`torch.ops.longattn.NAME`. A call takes the shortest way that serves its tensors.

    Every function below gets the operator's arguments by position, with defaults filled in.

    Args:
        schema: Exported programs name it, so a released one may only gain trailing defaults.
        compute: The implementation. Its results are new tensors.
        fake: Returns empty results with the shapes and strides of `compute`'s.
        save: `(ctx, arguments, results)`, as `setup_context` of an `autograd.Function`.
        backward: `(ctx, *grads)` returns gradients for the leading arguments. The rest get None.
        recorded: Returns the arguments that a call takes if autograd records it.
        cast: The arguments that `torch.autocast` converts when a traced program calls the
            operator. Eager callers apply `autocast` themselves, before they check dtypes.
        flops: Counts from shapes alone: the tensors may be fake.
        vmap: `(size, axes, *arguments)`, with each argument's mapped axis or None. Returns results
            whose first axis is the mapped one, or None to have the samples run one by one.
        splits: Lists the ways to share the work between the ranks of a DTensor.
        splittable: Returns a call's DTensors and other arguments in the form that `splits` needs.
            It may be applied twice.
    """

    def __init__(
        self,
        schema: str,
        compute: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        save: Callable[..., None] = lambda *_: None,
        backward: Callable[..., Sequence[Tensor | None]] = lambda *_: (),
        recorded: Callable[..., tuple[Any, ...]] = lambda *arguments: arguments,
        cast: Sequence[str] = (),
        flops: Callable[..., int] | None = None,
        vmap: Callable[..., Any] = lambda *_: None,
        splits: Callable[..., list[_sharding.Split]] = lambda *_: [],
        splittable: Callable[..., tuple[Any, ...]] = lambda *arguments: arguments,
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        packet = getattr(torch.ops.longattn, name)
        self.overload = packet.default
        parameters = self.overload._schema.arguments
        self._defaults = tuple(parameter.default_value for parameter in parameters)
        self._is_cast = [parameter.name in cast for parameter in parameters]
        self._tensors = [at for at, each in enumerate(parameters) if "Tensor" in str(each.type)]
        self._compute, self._vmap, self._for_autograd = compute, vmap, recorded
        sharding = self.overload, self._filled(splits), splittable
        self._for_ranks = functools.partial(_sharding.prepare, *sharding)
        self._record, self._record_in_transform = _recorders(name, save, backward)
        self._ways = compute, self._recorded, self.dispatched

        _library.impl(name, self._filled(compute), "CompositeExplicitAutograd")
        _library.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(self.overload, self._filled(fake), lib=_library)
        torch.library.register_vmap(self.overload, self._vmap_kernel, lib=_library)
        for key in _AUTOCAST_KEYS if cast else ():
            _library.impl(name, functools.partial(self._autocast_kernel, key), key.name)
        if flops is not None:
            _flops.register(packet, self._filled(flops))

    def __call__(self, *arguments: Any) -> Any:
        """Pass every argument, by position."""
        return self._ways[way_down(*[arguments[at] for at in self._tensors])](*arguments)

    def _recorded(self, *arguments: Any) -> Any:
        return self._record(*self._for_autograd(*arguments), self._compute)

    def dispatched(self, *arguments: Any) -> Any:
        """Take the longest way."""
        if not torch.compiler.is_compiling():  # Inference mode skips the autograd kernel.
            arguments = self._for_ranks(arguments)
        return self.overload(*arguments)

    def _fill(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher drops trailing arguments that equal their defaults."""
        return arguments + self._defaults[len(arguments) :]

    def _filled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: function(*self._fill(arguments))

    def _autograd_kernel(self, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        """Record one level of autograd, as torch's own operators do.

        `torch.func` calls this once for each of its levels. It refuses `register_autograd`.
        """
        refuse_tangents(arguments)
        arguments = self._for_ranks(self._fill(arguments))
        recording, tangents = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def below(*arguments: Any) -> Any:
            # A Function turns both modes off, and the levels below would then record nothing.
            with (
                torch.set_grad_enabled(recording),
                forward_ad._set_fwd_grad_enabled(tangents),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return self.overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        if not (recording and torch._C._any_requires_grad(*arguments)):
            return below(*arguments)
        arguments = self._for_autograd(*arguments)
        if not torch._C._are_functorch_transforms_active():
            return self._record(*arguments, below)
        with enable_single_level_autograd_function():
            return self._record_in_transform(*arguments, below)

    def _autocast_kernel(self, key: torch.DispatchKey, *arguments: Any) -> Any:
        pairs = zip(arguments, self._is_cast, strict=False)
        converted = [autocast(x)[0] if is_cast else x for x, is_cast in pairs]
        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(key)):
            return self.overload(*converted)

    def _vmap_kernel(self, info: Any, axes: tuple[Any, ...], *given: Any) -> tuple[Any, Any]:
        size, arguments = info.batch_size, self._fill(given)
        axes = tuple(axis if isinstance(axis, int) else None for axis in axes)  # Not for lists.
        axes += (None,) * (len(arguments) - len(axes))
        results = self._vmap(size, axes, *arguments)
        if results is None:
            results = self._one_by_one(size, list(zip(arguments, axes, strict=True)))
        return results, tree_map(lambda _: 0, results)

    def _one_by_one(self, size: int, pairs: list[tuple[Any, int | None]]) -> Any:
        if not size:  # A sample of zeros gives the shapes, and joins the results to the graph.
            zeros = (x if axis is None else x.sum(axis, dtype=x.dtype) for x, axis in pairs)
            return tree_map(lambda x: x.expand(0, *x.shape), self.overload(*zeros))
        samples = [
            self.overload(*(x if axis is None else x.select(axis, n) for x, axis in pairs))
            for n in range(size)
        ]
        return tree_map(lambda *each: torch.stack(each), *samples)


def mapped_first(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    """Return a view that starts with the mapped axis, for a vmap rule."""
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def _recorders(
    name: str, save: Callable[..., None], differentiate: Callable[..., Sequence[Tensor | None]]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return two forms of `record(*arguments, run)`, which adds `run(*arguments)` to the graph.

    Compiled autograd needs a `Function`. From torch 2.14 on, `torch.func` takes over any call of
    one, so its levels get the second form.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        arguments = inputs[:-1]
        results = inputs[-1](*arguments)
        save(ctx, arguments, results)
        return results

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        leading = differentiate(ctx, *grads)
        return (*leading, *(None,) * (len(ctx.needs_input_grad) - len(leading)))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    title = f"Longattn{name.title().replace('_', '')}"
    single_level: Any = type(title, (_SingleLevelFunction,), methods)
    return quick_apply(type(title, (torch.autograd.Function,), methods)), single_level.apply


def quick_apply(function: Any) -> Callable[..., Any]:
    """`Function.apply` adds only what `torch.func` needs, at a cost of microseconds."""
    return super(torch.autograd.Function, function).apply
