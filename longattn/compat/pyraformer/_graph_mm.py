"""Products over an index table."""

from torch import Tensor

from longattn.compat._operands import INDEX_DTYPES, operands, padded_product
from longattn.ops._tracing import frozen, recheck
from longattn.patterns._entries import MAX_ENTRIES


def graph_mm(
    t1: Tensor,
    t2: Tensor,
    q_k_mask: Tensor,
    k_q_mask: Tensor | None = None,
    is_t1_diagonaled: bool = False,
    padding: float = 0,
) -> Tensor:
    """Return the entries of `t1 @ t2.T` that a table lists, or multiply such entries by `t2`.

    Args:
        t1: (batch, length, heads, size), or (batch, length, heads, slots) if `is_t1_diagonaled`.
        t2: (batch, length, heads, size).
        q_k_mask: (length, slots) or (1, length, slots) integers on any device. An entry is a row
            of `t2`, or negative for an empty slot. A repeated row counts once for each slot.
        k_q_mask: Ignored. The transposed table is derived from `q_k_mask`, so that gradients are
            right for one-way edges too.
        padding: An empty slot scores `padding * size`. If `is_t1_diagonaled`, each empty slot adds
            `padding` to every channel of its row, and its weight is not read.

    Returns:
        (batch, length, heads, slots), or (batch, length, heads, size) if `is_t1_diagonaled`.
    """
    table = _two_dimensional(q_k_mask)
    rows, slots = table.shape[0], frozen(table.shape[1], "the number of slots")
    t1, t2 = operands(t1, t2, slots if is_t1_diagonaled else None)
    if rows != t1.shape[1]:
        raise ValueError(
            f"q_k_mask must have one row for each position, got q_k_mask.shape[-2] = {rows} and "
            f"t1.shape[1] = {t1.shape[1]}. Build the table for this length."
        )
    recheck(rows == t1.shape[1], "q_k_mask must have one row for each position")
    return padded_product(t1, t2, table, 0, slots, is_t1_diagonaled, padding)


def _two_dimensional(table: Tensor) -> Tensor:
    """Check everything about a table but its values, and drop a leading axis of size 1."""
    if not isinstance(table, Tensor):
        raise TypeError(
            f"q_k_mask must be a tensor, got {type(table).__name__}. Use torch.as_tensor()."
        )
    if table.numel() > MAX_ENTRIES:
        raise ValueError(
            f"q_k_mask must have at most {MAX_ENTRIES} entries, got {table.numel()}. "
            "Split its slots between several calls."
        )
    if table.dtype not in INDEX_DTYPES:
        raise TypeError(
            f"q_k_mask must hold signed integers, got {table.dtype}{_first_entry(table)}. "
            "Convert indices with .long(), or build the table with get_q_k."
        )
    if table.dim() != 2 and (table.dim() != 3 or table.shape[0] != 1):
        raise ValueError(
            "q_k_mask must have the shape (length, slots) or (1, length, slots), got "
            f"{tuple(table.shape)}. One table serves all samples and heads: call graph_mm once "
            "for each table."
        )
    if table.dim() == 2:
        return table
    recheck(table.shape[0] == 1, "q_k_mask must have the shape (1, length, slots)")
    return table[0]


def _first_entry(table: Tensor) -> str:
    """Describe the first entry that is not a whole number, or else the first of all."""
    if table.numel() == 0:
        return ""
    position = [0] * table.dim()
    if table.is_floating_point() and len(fractions := (table.frac() != 0).nonzero()):
        position = fractions[0].tolist()
    return f" with q_k_mask{position} = {table[tuple(position)].item()}"
