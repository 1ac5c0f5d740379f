"""The stretch of memory that a strided tensor covers, as bytes."""

import ctypes

import torch


def span_bytes(tensor):
    if tensor.numel() == 0:
        return 0
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size()


def raw_bytes(tensor):
    """Return the span itself as uint8. Autograd does not see writes to it, as with a kernel's."""
    size = span_bytes(tensor)
    if size == 0:
        return torch.empty(0, dtype=torch.uint8)
    memory = (ctypes.c_uint8 * size).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=torch.uint8)


def owned_bytes(tensor):
    """Return a mask over the span that is False in the gaps between the tensor's elements."""
    width = tensor.element_size()
    owned = torch.zeros(span_bytes(tensor) // width, dtype=torch.bool)
    if tensor.numel():
        owned.as_strided(tensor.shape, tensor.stride()).fill_(True)
    return owned.repeat_interleave(width)


class Copy:
    """A tensor's span for a kernel to work on elsewhere. Its gaps hold NaN, or -1 as integers."""

    POISON = 0xFF

    def __init__(self, tensor):
        self._tensor = tensor
        self._owned = owned_bytes(tensor)
        self.initial = raw_bytes(tensor).masked_fill(~self._owned, self.POISON)

    def write_back(self, final):
        """Apply the kernel's writes, and only those: another argument may share this memory."""
        changed = final != self.initial
        assert not (changed & ~self._owned).any(), "The kernel wrote between a tensor's elements."
        raw = raw_bytes(self._tensor)
        raw.copy_(torch.where(changed, final, raw))
