"""Runs a CPU kernel in a forked process, on tensors that touch pages which cannot be accessed."""

import ctypes
import faulthandler
import mmap
import multiprocessing
import resource
import signal
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

#: Wide enough that stepping a whole row or head too far still lands in it.
_GUARD_BYTES = 1 << 26
_LIMIT_SECONDS = 120

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class KernelFault(Exception):
    """A kernel touched what it must not, or never ended."""


class _Guarded:
    """A tensor's copy between two guards, shared with forks. Pages being coarse, it touches one."""

    def __init__(self, tensor: Tensor, at_end: bool) -> None:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        self._original = tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))
        size = self._original.nbytes
        self._room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._memory = torch.frombuffer(
            mmap.mmap(-1, self._room + 2 * _GUARD_BYTES), dtype=torch.uint8
        )
        start = _GUARD_BYTES + (self._room - size) * at_end
        self._span = self._memory[start : start + size].view(tensor.dtype).copy_(self._original)
        self.tensor = self._span.as_strided(tensor.shape, tensor.stride())

    def close(self) -> None:
        """Close the guards, in this process alone."""
        for offset in (0, _GUARD_BYTES + self._room):
            if _libc.mprotect(self._memory.data_ptr() + offset, _GUARD_BYTES, 0):
                raise OSError(ctypes.get_errno(), "mprotect failed")

    def write_back(self) -> None:
        if not torch.equal(self._original.view(torch.uint8), self._span.view(torch.uint8)):
            self._original.copy_(self._span)


def call(kernel: str, function: Callable[..., Any], names: Sequence[str], *arguments: Any) -> Any:
    """Call a function with its tensors against a guard at their starts, and again at their ends."""
    places = {id(each): at for at, each in enumerate(arguments) if isinstance(each, Tensor)}
    status, result, copies = _attempt(function, arguments, set(places))
    if status == -signal.SIGSEGV:
        if not _attempt(function, arguments, set())[0]:
            for key, at in places.items():
                if _attempt(function, arguments, {key})[0]:
                    name = names[at] if at < len(names) else f"argument {at}"
                    raise KernelFault(f"{kernel} reads or writes outside {name}")
        raise KernelFault(f"{kernel} reads or writes far outside its tensors")
    if status == -signal.SIGALRM:
        raise KernelFault(f"{kernel} did not end within {_LIMIT_SECONDS} s")
    if status:
        why = signal.strsignal(-status) if status < 0 else f"status {status}"
        raise KernelFault(f"{kernel} crashed: {why}")
    if isinstance(result, KernelFault):
        raise result
    for copy in copies:
        copy.write_back()
    return result


def _attempt(
    function: Callable[..., Any], arguments: Sequence[Any], closed: set[int]
) -> tuple[int, Any, list[_Guarded]]:
    """Return the exit status of both calls with some guards closed, their result and tensors."""
    tensors = {id(each): each for each in arguments if isinstance(each, Tensor)}
    sides = [{key: _Guarded(x, at_end) for key, x in tensors.items()} for at_end in (False, True)]

    def in_child(answer: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        for number in (signal.SIGSEGV, signal.SIGALRM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(_LIMIT_SECONDS)
        try:
            for copies in sides:
                for key in closed:
                    copies[key].close()
                result = function(
                    *(copies[id(x)].tensor if id(x) in copies else x for x in arguments)
                )
        except Exception as error:
            result = KernelFault(f"{type(error).__name__}: {error}")
        answer.send(result)

    context = multiprocessing.get_context("fork")
    answers, answer = context.Pipe(duplex=False)
    child = context.Process(target=in_child, args=(answer,), daemon=True)
    with warnings.catch_warnings():  # The child takes no lock that another thread could hold.
        warnings.simplefilter("ignore", DeprecationWarning)
        child.start()
    child.join()
    return child.exitcode or 0, answers.recv() if answers.poll() else None, [*sides[1].values()]
