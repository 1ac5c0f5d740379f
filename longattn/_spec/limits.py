"""The largest sizes that kernels take."""

MAX_HEAD_SIZE = 256
#: The head size of the slot products, which keep no row in registers.
MAX_PRODUCT_SIZE = 1024
#: The tiled CUDA kernels pad a head to the next of these sizes.
CUDA_TILED_SIZES = (32, 64, 96, 128, 256)
#: Positions are 32-bit inside the kernels, and sums of two must not overflow.
MAX_LENGTH = 2**30 - 1
