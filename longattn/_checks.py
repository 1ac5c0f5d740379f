"""Checks of the arguments of `attention`. They read shapes and types, never a tensor's values."""

import contextlib
import math
import numbers
import operator
from typing import Any, cast

import torch
from torch import Tensor

from longattn._spec.limits import MAX_ENTRIES, MAX_HEAD_SIZE, MAX_LENGTH
from longattn._spec.signatures.attention import BY_DISTANCE, SLOPE
from longattn.ops._backends.interface import Sizes, Traversal
from longattn.ops._grids import axes as grid_axes

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FLOAT32 = torch.finfo(torch.float32)


def dense(name: str, tensor: Any) -> None:
    """Refuse anything but an ordinary tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(tensor).__name__}. Use torch.as_tensor."
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "a nested tensor" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, got {kind}. Convert or pad it first.")


def inputs(query: Tensor, key: Tensor, value: Tensor, converted: bool = False) -> Sizes:
    """Check query, key and value together, and return batch, heads, queries and keys.

    If keys and values are to be `converted` to the queries' dtype, theirs may differ.
    """
    dtype, device = query.dtype, query.device
    allowed = _DTYPES if converted else (dtype,)
    if dtype not in _DTYPES or key.dtype not in allowed or value.dtype not in allowed:
        raise TypeError(
            "query, key and value must be all float32, all float16 or all bfloat16, got "
            f"{dtype}, {key.dtype} and {value.dtype}. Convert them with .to()."
        )
    if key.device != device or value.device != device:
        raise ValueError(
            f"query, key and value must be on one device, got {device}, {key.device} and "
            f"{value.device}. Move them with .to()."
        )
    shapes = q, k, v = query.shape, key.shape, value.shape
    if len(q) != 4 or len(k) != 4 or len(v) != 4:
        raise _shape_error(shapes, "have shape (batch, heads, length, size)", "Add missing axes.")
    batch, heads, queries, size = q
    key_batch, key_heads, keys, key_size = k
    if key_batch != batch or v[0] != batch:
        raise _shape_error(shapes, "have one batch size", "Share a tensor with .expand().")
    if v[1] != key_heads or v[2] != keys or key_size != size:
        rule = "agree: key and value in heads and length, query and key in size"
        raise _shape_error(shapes, rule, _TRANSPOSE)
    if heads % key_heads if key_heads else heads:
        raise _shape_error(shapes, "have key heads that divide the query heads", _TRANSPOSE)
    if not (0 < size <= MAX_HEAD_SIZE and 0 < v[3] <= MAX_HEAD_SIZE):
        raise _shape_error(
            shapes,
            f"have head sizes from 1 to {MAX_HEAD_SIZE}",
            "For larger ones, use torch's own attention.",
        )
    if queries > MAX_LENGTH or keys > MAX_LENGTH:
        raise _shape_error(shapes, f"have lengths up to {MAX_LENGTH}", "Split the sequence.")
    return batch, heads, queries, keys


_TRANSPOSE = "If they are (batch, length, heads, size), use .transpose(1, 2)."


def _shape_error(shapes: tuple[torch.Size, ...], rule: str, remedy: str) -> ValueError:
    query, key, value = map(tuple, shapes)
    return ValueError(f"query, key and value must {rule}, got {query}, {key} and {value}. {remedy}")


def companions(query: Tensor, sizes: Sizes, q_offset: int, given: Any) -> None:
    """Check the tensors among the `Options` that are `given`. `sizes` is from `inputs`."""
    batch, heads, queries, keys = sizes
    if given.sinks is not None:
        companion("sinks", given.sinks, query, "(heads,)", (heads,))
    if given.bias is not None:
        bias(given.bias, given.bias_kind, query, sizes)
    if given.key_mask is not None:
        companion("key_mask", given.key_mask, query, "(batch, keys)", (batch, keys))
    if given.global_mask is not None:
        companion("global_mask", given.global_mask, query, "(batch, keys)", (batch, keys))
        entries("global_mask", given.global_mask.numel())
        if given.offsets is None:
            queries_among_keys("global_mask", q_offset, queries, keys)
    if given.query_ids is not None or given.key_ids is not None:
        ids("segment_ids[0]", given.query_ids, query, "(batch, queries)", (batch, queries))
        ids("segment_ids[1]", given.key_ids, query, "(batch, keys)", (batch, keys))
    if given.offsets is not None:
        offsets(given.offsets, query)


def offsets(tensor: Tensor, query: Tensor) -> None:
    """Check a tensor `q_offset`."""
    shape = (query.shape[0], query.shape[2])[: max(tensor.dim(), 1)]
    ids("A tensor q_offset", tensor, query, "(batch,) or (batch, queries)", shape)
    if tensor.dtype == torch.bool:
        raise TypeError("A tensor q_offset must hold integers, got torch.bool. Use .long().")


def bias(table: Tensor, kind: int, query: Tensor, sizes: Sizes) -> None:
    batch, heads, _, _ = sizes
    if kind == SLOPE:
        shape = (batch, heads)[2 - min(max(table.dim(), 1), 2) :]
        companion("Alibi's slopes", table, query, "(heads,) or (batch, heads)", shape)
    elif kind == BY_DISTANCE:
        companion("RelativeBias's table", table, query, "(heads, n)", (heads, table.shape[-1]))
    else:
        dense("bias", table)
        pairs = zip(reversed(table.shape), reversed(sizes), strict=False)
        if table.dim() > 4 or any(own != 1 and own != size for own, size in pairs):
            raise ValueError(
                f"bias must broadcast to (batch, heads, queries, keys), here {sizes}, got "
                f"{tuple(table.shape)}. Give it an axis of size 1 where it does not vary."
            )
        _beside("bias", table, query)
    if not table.is_floating_point():
        raise TypeError(
            f"A bias must hold floating-point numbers, got {table.dtype}. For a bool mask, pass "
            'torch.where(mask, 0.0, float("-inf")).'
        )


def tables(query: Tensor, sizes: Sizes, traversal: Traversal) -> None:
    """Check that the tables or the grid of a `Traversal` fit the inputs."""
    batch, heads, queries, keys = sizes
    if traversal.grid:
        lengths = [axis.length for axis in grid_axes(traversal.grid)]
        if queries != math.prod(lengths) or keys != queries:
            raise ValueError(
                f"A Neighborhood on a grid of {tuple(lengths)} takes {math.prod(lengths)} queries "
                f"and keys, got {queries} and {keys}. Flatten the grid's axes into the length."
            )
    name, size = ("Select", traversal.block_size) if traversal.key_block else ("Ranges", 1)
    for table in traversal.table, traversal.stops:
        if table is None:
            continue
        _beside(f"The table of {name}", table, query)
        table_rows(name, table, queries, size)
        own_batch, own_heads = (1, 1, *table.shape)[-4:-2]
        if (own_batch != 1 and own_batch != batch) or (heads % own_heads if own_heads else heads):
            raise ValueError(
                f"A table of {name} with 4 axes must have a batch of 1 or {batch}, and heads that "
                f"divide the {heads} query heads, got {tuple(table.shape)}. Reshape or expand it."
            )


def table_rows(name: str, table: Tensor, queries: int, block: int) -> None:
    """Check that a table has a row for each `block` queries."""
    if table.shape[-2] != (rows := (queries + block - 1) // block):
        raise ValueError(
            f"{name} needs {rows} rows for {queries} queries, got a table of shape "
            f"{tuple(table.shape)}. Build it for these queries."
        )


def entries(name: str, count: int, remedy: str = "Split the batch.") -> None:
    """Refuse more than kernels can count. A symbolic count is checked when it is known."""
    if isinstance(count, int) and count > MAX_ENTRIES:
        raise ValueError(f"{name} holds at most {MAX_ENTRIES} entries, got {count}. {remedy}")


def companion(name: str, tensor: Any, query: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    """Check a tensor that goes with the inputs, whose `axes` must have this shape."""
    dense(name, tensor)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {axes}, here {shape}, got {tuple(tensor.shape)}. "
            "Reshape or expand it."
        )
    _beside(name, tensor, query)
    if tensor.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {tensor.dtype}. Use .real.")


def _beside(name: str, tensor: Tensor, query: Tensor) -> None:
    if tensor.device != query.device:
        raise ValueError(
            f"{name} must be on the inputs' device, {query.device}, got {tensor.device}. "
            "Move it with .to()."
        )


def ids(name: str, tensor: Any, query: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    """Check a companion that holds integers."""
    companion(name, tensor, query, axes, shape)
    if tensor.is_floating_point():
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}. Use .long().")


def integer(name: str, value: Any) -> int:
    """Return any kind of integer but a bool as an int."""
    if not isinstance(value, bool):
        if isinstance(value, int | torch.SymInt):
            return cast(int, value)
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, got {value!r}. Use int().")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return value


def offset(q_offset: Any, queries: int, keys: int) -> int:
    """Return the key position of query 0. By default the queries are the last keys."""
    if q_offset is None:
        return keys - queries
    if isinstance(q_offset, Tensor):
        raise TypeError(f"q_offset must be an integer, got a tensor, {q_offset}. Use int().")
    q_offset = integer("q_offset", q_offset)
    if q_offset < keys - MAX_LENGTH or q_offset > MAX_LENGTH - queries:
        raise ValueError(
            f"q_offset must keep every query within {MAX_LENGTH} positions of every key, got "
            f"{q_offset}. Count it from the first key that you pass."
        )
    return q_offset


def queries_among_keys(name: str, q_offset: int, queries: int, keys: int) -> None:
    """Check that queries can read their entries of a (batch, keys) tensor."""
    if q_offset < 0 or q_offset + queries > keys:
        raise ValueError(
            f"With {name}, each query must be one of the {keys} keys, got {queries} queries from "
            f"position {q_offset}. Pass a q_offset that places them among the keys."
        )


def scale_and_cap(scale: Any, softcap: Any) -> tuple[float | None, float]:
    """Return both as floats, with 0 for no cap."""
    if scale is not None:
        scale = real("scale", scale, "finite", _FLOAT32.min)
    return scale, 0.0 if softcap is None else real("softcap", softcap, "positive", _FLOAT32.tiny)


def real(name: str, value: Any, rule: str, low: float, high: float = _FLOAT32.max) -> float:
    """Return a number in `[low, high)` as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real | torch.SymFloat):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}. Use float().")
    number: Any = value
    if not low <= number < high:
        raise ValueError(f"{name} must be {rule}, got {value}. Leave it out for the default.")
    return cast(float, number) if isinstance(number, torch.SymFloat) else float(number)
