"""The instruction sets that libraries are built for."""

from dataclasses import dataclass, replace

#: The target of the library that holds the CUDA kernels. The others are in `CPU_TARGETS`.
CUDA = "cuda"


@dataclass(frozen=True)
class CpuTarget:
    """One instruction set. A machine runs it if it has every one of `features`."""

    name: str
    machine: str  # As `platform.machine()` spells it.
    features: tuple[str, ...]  # As /proc/cpuinfo spells them.
    llvm_cpu: str
    vector_bytes: int
    registers: int
    fma: bool
    llvm_features: tuple[str, ...] = ()


_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "popcnt", "sse4_2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

#: Best first.
CPU_TARGETS = (
    CpuTarget("avx512", "x86_64", _V4, "x86-64-v4", vector_bytes=64, registers=32, fma=True),
    CpuTarget("avx2", "x86_64", _V3, "x86-64-v3", vector_bytes=32, registers=16, fma=True),
    CpuTarget("sse2", "x86_64", (), "x86-64", vector_bytes=16, registers=16, fma=False),
    CpuTarget("neon", "aarch64", (), "generic", vector_bytes=16, registers=32, fma=True),
)
#: Targets with bfloat16 products, by the target whose library holds their few kernels. The names
#: of those end in `PACKED`. `sse4a` means AMD: no other maker's `vdpbf16ps` has been measured.
EXTENSIONS = {
    base.name: replace(
        base, name=f"{base.name}bf16", features=base.features + more, llvm_features=(flag,)
    )
    for base, more, flag in (
        (CPU_TARGETS[0], ("avx512_bf16", "sse4a"), "+avx512bf16"),
        (CPU_TARGETS[3], ("bf16",), "+bf16"),
    )
}
PACKED = "_packed"
