"""Peak memory as the operating system sees it, so that no allocator's share is missed."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.process import RETURN_FREED_PAGES, in_child

MIB = 2**20


def peak_memory(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> int:
    """Return the bytes by which one call raises a fresh process's peak resident memory.

    `prepare(*arguments)` is a module-level function that makes the inputs and returns the call.
    What it keeps is not counted. What the call returns is, and so is any code that the call is
    the first to load: `prepare` can make a small call to leave that out.
    """
    return peak_memories(prepare, [arguments])[0]


def peak_memories(
    prepare: Callable[..., Callable[[], Any]], cases: list[tuple[Any, ...]]
) -> list[int]:
    """Like `peak_memory` for each case's arguments in turn, all in one fresh process."""
    return in_child(_prepare_and_measure, prepare, cases, environment=RETURN_FREED_PAGES)


def _peak_growth(call: Callable[[], Any]) -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the current size.
    before = _status_bytes("VmRSS")
    result = call()
    peak = _status_bytes("VmHWM")
    del result
    return peak - before


def _prepare_and_measure(prepare: Callable[..., Any], cases: list[tuple[Any, ...]]) -> list[int]:
    return [_peak_growth(prepare(*arguments)) for arguments in cases]


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
