"""The host's compiler and linker: zig's clang and lld, aimed at an old glibc."""

import importlib.util
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from longattn.compiler.build.errors import BuildError, run_tool

#: The oldest glibc that a library must load on. The wheel's platform tag states it.
GLIBC = (2, 28)
#: With `-z now`, a missing symbol fails the load, and does not abort a later call.
_LINK = "-shared", "-s", "-Wl,--gc-sections,-z,noexecstack,-z,now,--version-script=exports"


def executable() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise BuildError("The ziglang package is missing. Build with `scripts/dev build`.")
    return Path(spec.origin).with_name("zig")


def triple(machine: str) -> str:
    return f"{machine}-linux-gnu.{GLIBC[0]}.{GLIBC[1]}"


def environment(cache_folder: Path) -> dict[str, str]:
    """Keep zig out of the user's home, and the user's include and library paths out of zig."""
    kept = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    folder = str(cache_folder / "zig")
    return {**kept, "ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}


def cc(arguments: Sequence[str], machine: str, cwd: Path, cache_folder: Path) -> None:
    """Run `zig cc` for Linux on `machine`, which need not be this one."""
    command = [str(executable()), "cc", "-target", triple(machine), *arguments]
    run_tool(command, cwd, environment(cache_folder))


def link(
    files: Mapping[str, bytes], exports: list[str], flags: list[str], machine: str, cache: Path
) -> bytes:
    """Link some files, in their order, into a shared library that has only these `exports`."""
    with tempfile.TemporaryDirectory(prefix="longattn-") as scratch:
        folder = Path(scratch)
        for name, data in files.items():
            (folder / name).write_bytes(data)
        (folder / "exports").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};\n")
        cc([*_LINK, *flags, *files, "-o", "kernels.so"], machine, folder, cache)
        return (folder / "kernels.so").read_bytes()
