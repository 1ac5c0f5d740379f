"""What the simulator raises."""


class Error(Exception):
    """A kernel could not be simulated to its end."""


class Fault(Error):
    """A kernel did something that is undefined, or refused, on a GPU."""


class Unsupported(Error):
    """A kernel uses something that the simulator does not know."""
