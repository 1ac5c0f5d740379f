"""Pyraformer's descriptions of its pyramid. Upstream's argument names are kept."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from longattn.patterns import Graph, _indices, _pyramid
from longattn.patterns._entries import MAX_ENTRIES

Device = torch.device | str | int | None


def get_mask(
    input_size: int, window_size: int | Sequence[int], inner_size: int, device: Device = None
) -> tuple[Tensor, list[int]]:
    """Return a dense (nodes, nodes) mask in which True is blocked, and the size of each level.

    Here `window_size` holds the strides, and `inner_size` is the number of neighbours.
    """
    length = _indices.whole("input_size", input_size)
    strides = _strides("window_size", window_size)
    graph = Graph.pyramid(length, strides, _indices.whole("inner_size", inner_size))
    blocked = graph.to_dense(graph.num_queries, graph.num_queries).logical_not_()
    return blocked.to(device), _pyramid.level_sizes(length, strides)


def get_q_k(
    input_size: int, window_size: int, stride: int | Sequence[int], device: Device = None
) -> Tensor:
    """Return the keys of each node as int32 (nodes, slots), with negative values in empty slots.

    Here `window_size` is the number of neighbours. The columns are neighbours, then children, with
    the parent last. The edges are those of `get_mask`, at every length.
    """
    length = _indices.whole("input_size", input_size)
    strides = _strides("stride", stride)
    reach = _indices.whole("window_size", window_size) // 2
    sizes = _pyramid.level_sizes(length, strides)
    levels = zip(sizes, sizes[1:], strides, strict=False)
    # A level's last parent has the most children, as it adopts those that are left over.
    children = max((size - (above - 1) * step for size, above, step in levels if above), default=0)
    if (entries := sum(sizes) * (2 * reach + children + 2)) > MAX_ENTRIES:
        raise ValueError(
            f"the table must have at most {MAX_ENTRIES} entries, got {entries}. Use smaller "
            "sizes, or longattn.Graph.pyramid, which stores no empty slots."
        )
    near = _pyramid.neighbours(length, strides, reach)
    # Before the start, upstream leaves the position itself: -1, -2 and so on.
    start = near[: min(reach, length)]
    before = torch.arange(len(start), device="cpu")[:, None] + torch.arange(-reach, 0, device="cpu")
    start[:, :reach] = before

    child, parent = _pyramid.families(length, strides)
    rank = child - torch.searchsorted(parent, parent)
    family = near.new_full((len(near), children + 1), -1)
    family[parent, rank] = child
    family[child, -1] = parent
    return torch.cat([near, family], dim=1).to(device=device, dtype=torch.int32)


def get_k_q(q_k_mask: Tensor) -> Tensor:
    """Return, for each entry, the first slot at which that key's own row lists the query.

    Empty slots keep their value, and a one-way edge gives -1. Nothing in longattn reads the result:
    it exists for code that passes it along.
    """
    given = _indices.as_tensor("q_k_mask", q_k_mask)
    table = _indices.table("q_k_mask", given)
    nodes = len(table)
    _indices.check_below(_indices.largest("q_k_mask", table), nodes, "nodes")
    used = table >= 0
    query, slot = used.nonzero().T
    key = table[used]
    edges, order = torch.sort(query * nodes + key, stable=True)
    back = key * nodes + query
    at = torch.searchsorted(edges, back).clamp(max=len(edges) - 1)
    slots = table.clone()
    slots[used] = slot[order[at]].where(edges[at] == back, -1)
    return slots.reshape(given.shape).to(torch.promote_types(given.dtype, torch.int32))


def _strides(name: str, strides: int | Sequence[int]) -> list[int]:
    """Read one stride as upstream's four levels, and a list as any number of them."""
    if isinstance(strides, Iterable) and getattr(strides, "ndim", None) != 0:
        return _pyramid.checked_strides(name, strides)
    return [_indices.whole(name, strides, least=1)] * 3
