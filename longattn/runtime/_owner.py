"""The package that this runtime serves. A vendored runtime differs from this one only here."""

from longattn._spec.abi import ABI as ABI
from longattn._spec.needs import NEEDS as NEEDS
from longattn._spec.targets import CUDA as CUDA
from longattn._version import __version__

NAME = "longattn"
VERSION = __version__
FOLDER_VARIABLE = "LONGATTN_KERNELS"
REINSTALL = "Reinstall longattn, or in a checkout run `python -m longattn.compiler kernels`."
ADD_CUDA = (
    "Install a wheel from `scripts/dev build`, or reinstall from source with CUDA switched on, "
    "as docs/cuda.md shows."
)
