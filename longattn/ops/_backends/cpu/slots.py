"""What `_backends.slots` needs of the CPU."""

from typing import Any

from longattn._spec.signatures import Signature
from longattn.ops._backends.cpu._tensors import dense_rows
from longattn.ops._backends.cpu._tensors import int_table as dilation_table
from longattn.ops._backends.launch import launch

__all__ = ["dilation_table", "run"]


def run(signature: Signature, arguments: dict[str, Any]) -> None:
    if "dilations" not in arguments:  # The kernels for tables read rows in place, by vectors.
        arguments |= {
            x: dense_rows(arguments[x]) for x in {"queries", "keys", "values"} & {*arguments}
        }
    launch(signature, arguments["out"].dtype, None, arguments)
