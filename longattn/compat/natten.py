"""NATTEN's fused neighbourhood attention, under its upstream names."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from longattn import Neighborhood, Window, _checks, attention, merge

__all__ = ["na1d", "na2d", "na3d"]

_PerAxis = int | Sequence[int]
#: These choose among NATTEN's own kernels, and change no result.
_TUNING = frozenset(
    {"q_tile_shape", "kv_tile_shape", "backward_q_tile_shape", "backward_kv_tile_shape"}
    | {"backward_kv_splits", "backward_use_pt_reduction", "run_persistent_kernel"}
    | {"kernel_schedule", "torch_compile"}
)


def _for_axes(count: int) -> Any:
    name = f"na{count}d"

    def function(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: _PerAxis,
        stride: _PerAxis = 1,
        dilation: _PerAxis = 1,
        is_causal: bool | Sequence[bool] | None = False,
        scale: float | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        backend: str | None = None,
        *,
        return_lse: bool = False,
        **tuning: Any,
    ) -> Any:
        """Compute attention to each token's neighbours, as `longattn.Neighborhood` defines them.

        Tensors are (batch, *grid, heads, size), and the log-sum-exp is (batch, *grid, heads).
        Every query also sees the `additional_keys`, (batch, n, key_heads, size). `backend`,
        `attention_kwargs` and NATTEN's tuning keywords have no effect.
        """
        for keyword in tuning:
            if keyword not in _TUNING:
                raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}")
        grid = _grid(count, query, key, value)
        causal = False if is_causal is None else is_causal
        pattern = Neighborhood(grid, kernel_size, stride, dilation, causal)
        query, key, value = (x.flatten(1, count).transpose(1, 2) for x in (query, key, value))
        out, lse = attention(query, key, value, pattern, scale=scale, return_lse=True)
        if additional_keys is not None or additional_values is not None:
            keys, values = _additional(additional_keys, additional_values, key, value)
            more = attention(query, keys, values, Window(None, None), scale=scale, return_lse=True)
            out, lse = merge((out, more[0]), (lse, more[1]))
        out = out.transpose(1, 2).contiguous().unflatten(1, grid)
        return (out, lse.transpose(1, 2).contiguous().unflatten(1, grid)) if return_lse else out

    function.__name__ = function.__qualname__ = name
    return function


def _grid(count: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        _checks.dense(name, tensor)
        if tensor.dim() != count + 3 or tensor.shape[:-2] != query.shape[:-2]:
            raise ValueError(
                f"na{count}d takes (batch, {', '.join('XYZ'[:count])}, heads, size), with one "
                f"batch and grid, got a query of {tuple(query.shape)} and a {name} of "
                f"{tuple(tensor.shape)}. If heads come before the grid, use .movedim(1, -2)."
            )
    return tuple(query.shape[1:-2])


def _additional(keys: Any, values: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Check the additional tokens, and put their heads first, as `key` and `value` have them."""
    if keys is None or values is None:
        raise ValueError("additional_keys and additional_values go together, got one. Pass both.")
    _checks.dense("additional_keys", keys)
    for name, given, like in ("additional_keys", keys, key), ("additional_values", values, value):
        shape = (like.shape[0], *keys.shape[1:2], like.shape[1], like.shape[3])
        _checks.companion(name, given, like, "(batch, n, key_heads, size)", shape)
    return keys.transpose(1, 2), values.transpose(1, 2)


na1d, na2d, na3d = map(_for_axes, (1, 2, 3))
