"""Importing this lets a program that names "cuda" run, unchanged, on the simulated device."""

import atexit
import contextlib
import time
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map

from longattn.runtime import _loader
from simulated import device


class _Renaming(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = tree_map(_renamed, (args, kwargs or {}))
        return function(*args, **kwargs)


def _renamed(value):
    return device.NAME if isinstance(value, str) and value == "cuda" else value


def _load(folder, where=None, load=_loader.load):
    return (
        device.library() if where is not None and where.type == device.NAME else load(folder, where)
    )


@contextlib.contextmanager
def _capture(graph, stream=None):
    """The calls run at once, and may not wait. Nothing is recorded, so a replay does nothing."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _compile(*args, **kwargs):
    raise NotImplementedError("the simulated device has no compiler")


device.install()
_Renaming().__enter__()
_loader.load = _load
torch.cuda.get_device_name = lambda device=None: "the simulator, whose times mean nothing"
torch.cuda.Stream = torch.cuda.current_stream = lambda: SimpleNamespace(wait_stream=lambda _: None)
torch.cuda.stream = contextlib.nullcontext
torch.cuda.CUDAGraph, torch.cuda.graph = lambda: SimpleNamespace(replay=lambda: None), _capture
torch.compile = _compile
# Autograd's thread for the device aborts the process if Python ends while it frees the last graph.
atexit.register(time.sleep, 0.2)
