"""The version, where both the build side and the run side can read it."""

__version__ = "0.1.0"
