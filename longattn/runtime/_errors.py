"""The runtime's one exception."""


class LoadError(RuntimeError):
    """The compiled kernels are missing or damaged, or this machine cannot run them."""
