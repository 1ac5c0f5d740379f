"""Links CPU kernels and the thread shim into one library."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from longattn.compiler.build import audit, zig

SHIM = Path(__file__).parents[3] / "runtime" / "shim.c"
SHIM_EXPORT = "longattn_bind_threads"

_FLAGS = (
    *("-O2", "-g0", "-fPIC", "-shared", "-s"),
    "-Wl,--version-script=exports.map",
    "-Wl,--gc-sections",
    "-Wl,-z,noexecstack",
    "-Wl,-z,now",  # A missing symbol then fails the load, and does not abort a later call.
)


def link(objects: Mapping[str, bytes], machine: str, cache_folder: Path) -> bytes:
    """Return a library that exports each object's kernel, by name, and nothing else of TVM's."""
    names = sorted(objects)
    exports = [SHIM_EXPORT, *map(audit.symbol_of, names)]
    with tempfile.TemporaryDirectory(prefix="longattn-") as scratch:
        folder = Path(scratch)
        for name in names:
            (folder / f"{name}.o").write_bytes(objects[name])
        (folder / "exports.map").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};\n")
        shutil.copyfile(SHIM, folder / SHIM.name)
        inputs = [SHIM.name, *(f"{name}.o" for name in names)]
        zig.cc([*_FLAGS, *inputs, "-o", "kernels.so"], machine, folder, cache_folder)
        library = (folder / "kernels.so").read_bytes()
    audit.check_library("CPU", library, machine, exports)
    return library
