"""What `_backends.slots` needs of CUDA. The kernels take any strides and alignment."""

from typing import Any

from longattn._spec.signatures import Signature
from longattn.ops._backends.cuda._tensors import int_table as dilation_table
from longattn.ops._backends.launch import launch

__all__ = ["dilation_table", "run"]


def run(signature: Signature, arguments: dict[str, Any]) -> None:
    launch(signature, arguments["out"].dtype, arguments["out"].device, arguments)
