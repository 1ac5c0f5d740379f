"""Which products the tiled kernels of each CPU target use."""

from longattn._spec.targets import CpuTarget
from longattn.compiler.isa.packed_cores import DotCores, MatrixCores
from longattn.compiler.isa.vector_cores import VectorCores
from longattn.compiler.isa.vectors import Vectors

_CORES: dict[str, type[VectorCores]] = {"avx512bf16": DotCores, "neonbf16": MatrixCores}


def cores_for(target: CpuTarget, height: int, vectors: int, widest: int) -> VectorCores:
    return _CORES.get(target.name, VectorCores)(Vectors(target), height, vectors, widest)
