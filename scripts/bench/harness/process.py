"""Fresh child processes, and the allocator settings that they start with."""

import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")
_environment_lock = threading.Lock()

# torch allocates through glibc on some platforms and through mimalloc on others.

#: For timing. Otherwise whoever makes large temporaries pays for page faults on every call.
KEEP_FREED_PAGES = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}",
    "MIMALLOC_PURGE_DELAY": "-1",
}
#: For memory. Otherwise a call can hide its needs in pages that its set-up has freed.
RETURN_FREED_PAGES = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536",
    "MIMALLOC_PURGE_DELAY": "0",
}


class ChildError(RuntimeError):
    """A child process raised an exception or died."""


def in_child(function: Callable[..., T], *arguments: Any, environment: Mapping[str, str]) -> T:
    """Return `function(*arguments)`, computed in a new interpreter. All three must pickle.

    The allocator has its defaults, unless `environment` sets it.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(sender, function, arguments))
    with _environment_lock, sender, mock.patch.dict(os.environ):
        for name in KEEP_FREED_PAGES:
            os.environ.pop(name, None)
        os.environ.update(environment)
        child.start()
    try:
        result, failure = receiver.recv()
    except EOFError:
        child.join()
        raise ChildError(f"{function.__name__} died with exit code {child.exitcode}.") from None
    child.join()
    if failure:
        raise ChildError(failure)
    return result


def _answer(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        sender.send((function(*arguments), None))
    except Exception:
        sender.send((None, traceback.format_exc()))
