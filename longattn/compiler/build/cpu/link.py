"""Links CPU kernels and the thread shim into one library."""

from collections.abc import Mapping
from pathlib import Path

from longattn.compiler.build import audit, zig

SHIM = Path(__file__).parents[3] / "runtime" / "shim.c"
SHIM_EXPORT = "longattn_bind_threads"


def link(objects: Mapping[str, bytes], machine: str, cache_folder: Path) -> bytes:
    """Return a library that exports each object's kernel, by name, and nothing else of TVM's."""
    names = sorted(objects)
    exports = [SHIM_EXPORT, *map(audit.symbol_of, names)]
    files = {SHIM.name: SHIM.read_bytes()} | {f"{name}.o": objects[name] for name in names}
    library = zig.link(files, exports, ["-O2", "-g0", "-fPIC"], machine, cache_folder)
    audit.check_library("CPU", library, machine, exports)
    return library
