"""Compiles and loads the benchmarks' own C files."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path


def c_library(source: Path, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        command, path = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC"], f"{folder}/lib.so"
        subprocess.run([*command, *flags, str(source), "-o", path], check=True)
        return ctypes.CDLL(path)
