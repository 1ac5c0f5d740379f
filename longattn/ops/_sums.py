"""A sum whose bits do not depend on the thread count, as those of torch's own may."""

from torch import Tensor


def ordered_sum(terms: Tensor, axis: int) -> Tensor:
    """Add up along an axis, which stays, by folding it in half again and again.

    This overwrites `terms`, which must not be empty along that axis.
    """
    count = terms.shape[axis]
    while count > 1:
        half, count = count // 2, count - count // 2
        terms.narrow(axis, 0, half).add_(terms.narrow(axis, count, half))
    return terms.narrow(axis, 0, 1)
