"""Which products the tiled kernels of each CPU target use."""

from collections.abc import Callable

from longattn.compiler.isa.packed_cores import DotCores, MatrixCores
from longattn.compiler.isa.paired_cores import paired_if_fewer
from longattn.compiler.isa.vector_cores import VectorCores
from longattn.compiler.isa.vectors import Vectors

_CORES: dict[str, Callable[..., VectorCores]] = {
    "avx512": paired_if_fewer,
    "avx512bf16": DotCores,
    "neonbf16": MatrixCores,
}


def cores_for(v: Vectors, height: int, vectors: int, widest: int) -> VectorCores:
    return _CORES.get(v.target.name, VectorCores)(v, height, vectors, widest)
