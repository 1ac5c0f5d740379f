"""The runtime's one exception."""

REINSTALL = "Reinstall longattn, or in a checkout run `python -m longattn.compiler kernels`."


class LoadError(RuntimeError):
    """The compiled kernels are missing or damaged, or this machine cannot run them."""
