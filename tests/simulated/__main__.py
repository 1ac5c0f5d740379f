"""`python -m simulated SCRIPT`: run a script that names "cuda", and print each launch's counts."""

import runpy
import sys

from simulated import as_cuda, device  # noqa: F401

if len(sys.argv) < 2:
    sys.exit(__doc__)
device.report = print
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
