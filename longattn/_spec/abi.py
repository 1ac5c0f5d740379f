"""The number that a library and the code that calls it must share."""

import zlib

from longattn._spec.signatures import attention, listed, products

#: Raised whenever an entry point of the thread shim, or the meaning of an argument, changes.
_REVISION = 1
_TABLES = [(each.name, each.arguments) for each in (*listed(attention), *listed(products))]
ABI = zlib.crc32(repr((_REVISION, _TABLES)).encode())
