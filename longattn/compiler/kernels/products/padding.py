"""What the empty slots of a slot product add to a sum."""

from longattn.compiler.ir import Expr, cast, compute_type, select


def padding(fill: Expr, empty_slots: Expr, dtype: str) -> Expr:
    """With no empty slot it is zero, even for an infinite `fill`."""
    fill, count = (cast(x, compute_type(dtype)) for x in (fill, empty_slots))
    return select(empty_slots > 0, fill * count, 0)
