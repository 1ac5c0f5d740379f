"""The largest sizes that kernels take."""

MAX_HEAD_SIZE = 576
#: The head size of the slot products, which keep no row in registers.
MAX_PRODUCT_SIZE = 1024
#: Positions are 32-bit inside the kernels, and sums of two must not overflow.
MAX_LENGTH = 2**30 - 1
#: Tables and compressed rows count their entries in 32 bits.
MAX_ENTRIES = 2**31 - 1
