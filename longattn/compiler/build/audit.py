"""Checks that a linked library keeps the binary contract of docs/runtime.md."""

import io
from collections.abc import Collection, Iterator
from typing import Any

from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.zig import GLIBC

_GLIBC_LIBRARIES = frozenset(
    {"libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2", "librt.so.1"}
    | {"ld-linux-x86-64.so.2", "ld-linux-aarch64.so.1"}
)
_ELF_MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64"}
_EXECUTABLE = 1  # PF_X


def symbol_of(kernel: str) -> str:
    """Return the name under which apache-tvm-ffi looks a kernel up."""
    return f"__tvm_ffi_{kernel}"


def check_library(name: str, data: bytes, machine: str, exports: Collection[str]) -> None:
    """Raise unless the library exports just `exports`, and needs just an old glibc and the FFI."""
    from elftools.elf.elffile import ELFFile

    elf = ELFFile(io.BytesIO(data))
    problems = [*_loading(elf, machine), *_imports(elf), *_exports(elf, exports)]
    if problems:
        listing = "".join(f"\n  {problem}" for problem in problems)
        raise BuildError(
            f"The {name} library breaks the binary contract:{listing}\n"
            "A kernel may call only glibc and apache-tvm-ffi. Check the ones that changed last."
        )


def _loading(elf: Any, machine: str) -> Iterator[str]:
    if elf["e_machine"] != _ELF_MACHINES[machine]:
        yield f"it is for {elf['e_machine']}, not {machine}"
    for tag in elf.get_section_by_name(".dynamic").iter_tags():
        if tag["d_tag"] == "DT_NEEDED" and tag.needed not in _GLIBC_LIBRARIES:
            yield f"it needs {tag.needed}"
        elif tag["d_tag"] in ("DT_RPATH", "DT_RUNPATH"):
            yield "it has a search path"
    stacks = list(elf.iter_segments("PT_GNU_STACK"))
    if not stacks or stacks[0]["p_flags"] & _EXECUTABLE:
        yield "it needs an executable stack"


def _imports(elf: Any) -> Iterator[str]:
    indices = elf.get_section_by_name(".gnu.version")
    needs = elf.get_section_by_name(".gnu.version_r")
    for position, symbol in enumerate(elf.get_section_by_name(".dynsym").iter_symbols()):
        if not symbol.name or symbol["st_shndx"] != "SHN_UNDEF":
            continue
        need = needs and needs.get_version(indices.get_symbol(position)["ndx"])
        if need and not _is_old_glibc(need[1].name):
            yield f"it needs {symbol.name} from {need[1].name}"
        elif not need and not _may_be_unversioned(symbol):
            yield f"it needs the symbol {symbol.name}"


def _is_old_glibc(version: str) -> bool:
    library, _, number = version.partition("_")
    parts = number.split(".")[:2]
    return library == "GLIBC" and parts[0].isdigit() and tuple(map(int, parts)) <= GLIBC


def _may_be_unversioned(symbol: Any) -> bool:
    """A weak symbol may stay unresolved, but a call through one of TVM's would then crash."""
    optional = symbol["st_info"]["bind"] == "STB_WEAK" and "TVM" not in symbol.name
    return optional or symbol.name.startswith("TVMFFI")


def _exports(elf: Any, expected: Collection[str]) -> Iterator[str]:
    symbols = elf.get_section_by_name(".dynsym").iter_symbols()
    found = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    yield from (f"it lacks {name}" for name in sorted(set(expected) - found))
    yield from (f"it exports {name}" for name in sorted(found - set(expected)))
