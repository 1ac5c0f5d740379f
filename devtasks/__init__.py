"""What the tasks in tasks.py do."""

import importlib
import sys

# The tasks use longattn's build side alone. Beside a user's torch, of whatever version, importing
# the package would load the run side too.
if "torch" not in sys.modules:
    sys.modules["torch"] = None  # type: ignore[assignment]
    importlib.import_module("longattn")
    del sys.modules["torch"]
