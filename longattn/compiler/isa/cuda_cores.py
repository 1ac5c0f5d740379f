"""Which products the tiled kernels of each GPU generation use."""

from longattn._spec.generations import HOPPER
from longattn.compiler.ir import HALVES
from longattn.compiler.isa.warp_cores import Cores, PlainCores, TensorCores
from longattn.compiler.isa.warpgroup_cores import WarpgroupCores

_CORES: dict[str, type[Cores]] = {HOPPER.architecture: WarpgroupCores}


def cores_for(dtype: str, architecture: str) -> type[Cores]:
    return _CORES.get(architecture, TensorCores) if dtype in HALVES else PlainCores
