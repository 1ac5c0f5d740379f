"""Runs the compiler, or kernels that may crash, in child processes."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

#: `python -m longattn.compiler` as the toolchain runs it: with no torch, which is slow to import.
_COMPILER = (
    "import runpy, sys; sys.modules['torch'] = None; "
    "runpy.run_module('longattn.compiler', run_name='__main__')"
)
_COMPILER_ERROR = "error: "

Running = contextlib.AbstractContextManager[Callable[[], bytes]]


class ChildError(Exception):
    """A child failed. The message's first line says how."""


class TimeLimitError(ChildError):
    """A child ran out of time."""


@contextlib.contextmanager
def started(
    arguments: Sequence[str], limit: float | None, extra: Mapping[str, str]
) -> Iterator[Callable[[], bytes]]:
    """Start Python, and yield a function that waits for what it prints.

    Nothing that the child starts outlives the block.
    """
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.monotonic()
        child = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=log,
            env={**os.environ, **extra},
            start_new_session=True,
        )

        def wait() -> bytes:
            try:
                status = child.wait(limit and start + limit - time.monotonic())
            except subprocess.TimeoutExpired:
                raise TimeLimitError(f"no answer within {limit:g} s") from None
            out.seek(0)
            log.seek(0)
            if status:
                raise ChildError(_explain(status, log.read()))
            return out.read()

        try:
            yield wait
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _explain(status: int, log: str) -> str:
    if status < 0:
        return f"crashed: {signal.strsignal(-status)}"
    _, found, message = f"\n{log}".partition(f"\n{_COMPILER_ERROR}")
    lines = log.strip().splitlines() or [f"exited with status {status}"]
    return message.strip() if found else lines[-1]


def compiler(arguments: Sequence[str], limit: float | None = None) -> Running:
    return started(["-c", _COMPILER, *arguments], limit, {})
