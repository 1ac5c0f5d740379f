"""Run kernels on buffers that touch inaccessible pages, so that a stray access is a crash."""

import contextlib
import ctypes
import mmap
from unittest import mock

import torch
from support.spans import Copy

from longattn import runtime

#: Wide enough that stepping a whole row or head too far still lands in it.
GUARD_BYTES = 1 << 24
SIDES = ("start", "end")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_PROT_NONE = 0


class Guarded:
    """A copy of a tensor between two guards. Pages being coarse, it touches only one of them.

    `overhang` pushes that many elements into the guard, to show that the guard works.
    """

    def __init__(self, tensor, side, overhang=0):
        self._copy = Copy(tensor)
        size, width = len(self._copy.initial), tensor.element_size()
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = mmap.mmap(-1, room + 2 * GUARD_BYTES, flags=mmap.MAP_PRIVATE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        self._room = memory[GUARD_BYTES : GUARD_BYTES + room].fill_(Copy.POISON)
        start = -overhang * width if side == "start" else room - size + overhang * width
        self._span = memory[GUARD_BYTES + start :][:size].copy_(self._copy.initial)
        self.tensor = self._span.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        for offset in (0, GUARD_BYTES + room):
            if _libc.mprotect(memory.data_ptr() + offset, GUARD_BYTES, _PROT_NONE):
                raise OSError(ctypes.get_errno(), "mprotect failed")

    def write_back(self):
        self._copy.write_back(self._span)
        self._span.fill_(Copy.POISON)
        assert (self._room == Copy.POISON).all(), "The kernel wrote outside a tensor."


def call_guarded(kernel, arguments, side):
    guarded = {id(each): Guarded(each, side) for each in arguments if torch.is_tensor(each)}
    kernel(*(guarded[id(each)].tensor if id(each) in guarded else each for each in arguments))
    for each in guarded.values():
        each.write_back()


@contextlib.contextmanager
def intercepted(launch):
    """Turn every launch into `launch(name, arguments)`. Yields the names launched so far."""
    launched = set()

    def kernel(name, device=None):
        launched.add(name)
        return lambda *arguments: launch(name, arguments)

    with mock.patch.object(runtime, "kernel", kernel):
        yield launched


def guard_pages(side):
    """Within this context, every tensor that a kernel is handed touches a guard on `side`."""
    real = runtime.kernel
    return intercepted(lambda name, arguments: call_guarded(real(name), arguments, side))
