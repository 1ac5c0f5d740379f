"""What an array means. Where it could mean two things, the user is asked which."""

import torch
from torch import Tensor

from longattn.patterns import _entries, _indices

#: What an array can be, for `--as`.
KINDS = {
    "index": "an index table",
    "edges": "an edge list",
    "mask": "a mask in which True is visible",
    "blocked": "a mask in which True is blocked",
}
#: Names that say what an array is. "mask" does not say which of the two it is.
_NAMED = {
    "index": "index",
    "q_k_mask": "index",
    "edge_index": "edges",
    "edges": "edges",
    "layout": "mask",
}
NAMES = (*_NAMED, "mask", "pattern")
_LOWEST_BIAS = -9984  # An additive mask hides keys with -1e4 or less, which is this in bfloat16.


def kind_of(array: Tensor, name: str, is_layout: bool) -> str:
    """Return the one kind that an array of this name can be."""
    if name in _NAMED:
        return _NAMED[name]
    if array.layout != torch.strided:
        if is_additive(array.to_sparse_coo().coalesce().values()):
            raise _ask("its stored values look like an additive mask's", "blocked", "mask")
        return "mask"
    if array.numel() == 0 or is_additive(array):
        return "mask"
    low, high = (bound.item() for bound in _comparable(array).aminmax())
    is_mask = name.endswith("mask") or is_layout
    if low >= 0 and (high in (0, 1) or is_mask) and _holds_only(array, 0, high):
        if high == 0:
            raise _ask("a mask of zeros may hide all keys or none", "mask", "blocked")
        if _looks_blocked(array != 0):
            raise _ask(
                "True may mean blocked here, as in nn.MultiheadAttention and Pyraformer, since "
                "no query would see itself",
                "blocked",
                "mask",
            )
        return "mask"
    values = f"{array.dtype} of shape {tuple(array.shape)}, from {low:g} to {high:g},"
    if array.is_floating_point() or is_mask:
        raise _ask(f"{values} may be weights, a bias or indices", "mask", "blocked", "index")
    if array.dim() == 2 and array.shape[1] == 2 and low >= 0:
        raise _ask(f"{values} may be two keys per query, or pairs of nodes", "index", "edges")
    if array.dim() == 2 and len(array) == 2 and low >= 0:
        return "edges"
    may_be_counts = low >= 0 and high < array.shape[-1] == array.shape[-2]
    if high <= 1 or _holds_only(array, low, high) or may_be_counts:
        raise _ask(f"{values} may be keys or a mask's marks", "index", "mask", "blocked")
    return "index"


def _ask(doubt: str, *kinds: str) -> ValueError:
    choices = " or ".join(f"--as {kind}" for kind in kinds)
    return ValueError(f"{doubt}. Pass {choices}.")


def _comparable(array: Tensor) -> Tensor:
    """Torch cannot order its wide unsigned integers, nor its 8-bit floats."""
    if array.is_floating_point():
        return array.float() if array.element_size() == 1 else array
    return array if array.is_signed() or array.element_size() == 1 else array.long()


def _holds_only(array: Tensor, *values: float) -> bool:
    return bool(((array == values[0]) | (array == values[1])).all())


def is_additive(array: Tensor) -> bool:
    """Say whether a dense array holds only zeros and scores that hide a key, and some of those."""
    if array.layout != torch.strided or array.is_complex():
        return False
    if not array.is_signed() or array.element_size() == 1:
        return False
    hidden = array <= _LOWEST_BIAS
    return bool(hidden.any() and (hidden | (array == 0)).all())


def _looks_blocked(mask: Tensor) -> bool:
    """A graph without loops has a false diagonal too, but is neither mostly true nor a staircase.

    In a staircase, a row that turns true after the diagonal stays true, as where a causal mask,
    a window or packed documents block the later keys.
    """
    for offset in {0, mask.shape[-1] - mask.shape[-2]}:
        if not mask.diagonal(offset, -2, -1).any():
            later = mask.triu(offset + 1)
            is_staircase = later.any() and not (later[..., :-1] & ~later[..., 1:]).any()
            if is_staircase or 2 * mask.count_nonzero() > mask.numel():
                return True
    return False


def visible(array: Tensor, kind: str) -> Tensor:
    """Return a mask of either kind as one whose non-zero entries are visible."""
    if array.layout != torch.strided:
        if kind == "mask":
            return array
        blocked = _indices.visible("the mask", array)
        _entries.check(array.numel() - blocked.shape[1])
        return torch.ones(array.shape, dtype=torch.bool).index_put_(
            (*blocked,), torch.tensor(False)
        )
    if kind == "blocked" or is_additive(array):
        return array == 0
    array = _comparable(array)
    remedy = "If zero is visible, pass --as blocked. Otherwise save a bool mask."
    _indices.refuse_any("the mask", array, ~(array >= 0), "hold no negative or NaN", remedy)
    return array != 0
