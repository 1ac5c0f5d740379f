"""Compiles the translation unit that nvcc gets, launcher and all, for this CPU."""

import functools
import re
import tempfile
from pathlib import Path

from longattn.compiler.build import sources
from longattn.compiler.build.cache import Cache, make_key, sha256, write_atomically
from longattn.compiler.build.cuda import nvcc
from longattn.compiler.build.errors import run_tool

HERE = Path(__file__).parent
COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing"]
RUNTIME = [*COMMON, "-O3", "-fno-semantic-interposition", "-Wall", "-Werror"]
KERNEL = [
    *COMMON,
    "-O1",
    "-w",
    "-ftrivial-auto-var-init=pattern",
    "-fsanitize=thread,signed-integer-overflow,integer-divide-by-zero,shift-exponent,bounds",
    "-fno-sanitize-recover=undefined",
    "--param=tsan-instrument-func-entry-exit=0",
]

_ASM = re.compile(r'asm(?: volatile)?\("([\w.:]+)([^"]*);"(.*)\);')
_OPERAND = re.compile(r'"[=+]?[a-z]"\((\w+)\)')
_DYNAMIC_SHARED = re.compile(r"extern __shared__ __align__\(\d+\) (\w+) (\w+)\[\];")
_STATIC_SHARED = re.compile(r"__shared__ alignas\(\d+\) (\w+) (\w+)\[(\d+)\];")
# The launcher only compares its arguments, and would be half of the compile time.
_LAUNCHER = "#define TVM_DLL "
_PLAIN_LAUNCHER = _LAUNCHER + 'EMULATOR_UNCHECKED __attribute__((optimize("O0"))) '


def translation_unit(kernel):
    """Return a catalogue entry's CUDA source, importing TVM only if it is not in the cache."""

    def lower():
        from longattn.compiler.build.cuda import target

        return target.source(kernel, sources.load_generator(kernel.generator)).encode()

    modules = [kernel.generator.rpartition(":")[0], "longattn.compiler.build.cuda.target"]
    key = make_key(cuda_source=repr(kernel), code=sources.fingerprint(modules))
    return Cache.default().get_or_make(key, lower).decode()


def translate(source):
    """Rewrite, line for line, what a host compiler cannot take: PTX and shared declarations."""
    source = _ASM.sub(_instruction, source)
    source = _DYNAMIC_SHARED.sub(r"auto* \2 = (\1*)emulator::DynamicShared();", source)
    source = _STATIC_SHARED.sub(
        r"auto* \2 = (\1*)emulator::StaticShared(__LINE__, sizeof(\1[\3]));", source
    )
    if left := re.search(r"__shared__.*|\basm\s*(volatile\s*)?\(.*|__asm__.*", source):
        raise NotImplementedError(f"The emulator cannot translate: {left[0]}")
    return source.replace(_LAUNCHER, _PLAIN_LAUNCHER)


def _instruction(match):
    opcode, operands, bindings = match.groups()
    names = _OPERAND.findall(bindings)
    tokens = re.findall(r"[^\s,{}\[\]]+", operands)
    arguments = [names[int(token[1:])] if token[0] == "%" else token for token in tokens]
    return f"emulator::{re.sub(r'[.:]+', '_', opcode)}({', '.join(arguments)});"


@functools.cache
def runtime_library():
    def build(folder):
        files = sorted(HERE.glob("runtime/*.cc"))
        run_tool(["g++", *RUNTIME, f"-I{HERE / 'include'}", "-shared", *files, "-o", "out"], folder)

    return _cached(_key(runtime=_digests("runtime/*")), build)


def kernel_library(source):
    """Return the path of a library built from CUDA source, which is saved beside it."""
    key = _key(kernel=source)
    unit = _folder() / f"{key}.cc"

    def build(folder):
        write_atomically(unit, translate(source).encode())
        includes = [f"-I{HERE / 'include'}", f"-I{nvcc.ffi_headers()}"]
        run_tool(["g++", *KERNEL, *includes, "-c", unit, "-o", "kernel.o"], folder)
        # Linked apart, so that the emulator's runtime stands in for the sanitizers' own.
        run_tool(["g++", "-shared", "kernel.o", "-o", "out"], folder)

    return _cached(key, build)


def _cached(key, build):
    def make():
        with tempfile.TemporaryDirectory() as folder:
            build(Path(folder))
            return Path(folder, "out").read_bytes()

    path = _folder() / f"{key}.so"
    if not path.exists():
        write_atomically(path, Cache.default().get_or_make(key, make))
    return path


def _folder():
    return Cache.default().folder / "emulator"


def _key(**inputs):
    return make_key(**inputs, code=_digests("include/*") + _digests("compiler.py"), gcc=_gcc())


def _digests(glob):
    return [sha256(path.read_bytes()) for path in sorted(HERE.glob(glob))]


@functools.cache
def _gcc():
    return run_tool(["g++", "--version"]) + run_tool(["g++", "-dumpmachine"])
