"""The number that a library and the code that calls it must share."""

import zlib

from longattn._spec.signatures import Signature, attention, products

#: Raised whenever an entry point of the thread shim, or the meaning of an argument, changes.
_REVISION = 1
_TABLES = [
    (signature.name, signature.arguments)
    for family in (attention, products)
    for signature in vars(family).values()
    if isinstance(signature, Signature)
]
ABI = zlib.crc32(repr((_REVISION, _TABLES)).encode())
