"""The installed package in a new process: a read-only home, no compiler, a debugger."""

import os
import subprocess
import sys

import pytest

CALL = """
import torch, longattn
values = torch.randn(1, 2, 300, 16, requires_grad=True)
output = longattn.attention(values, values, values, longattn.Window(0, 0))
output.sum().backward()
torch.testing.assert_close(output, values)
torch.testing.assert_close(values.grad, torch.ones_like(values), atol=1e-4, rtol=0)
"""

# Root can write anywhere, so this watches what the process tries to do, not what it achieves.
WATCHED = """
import os, sys, torch
{preparation}
deeds = []

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event.startswith(("subprocess.", "socket.", "os.mkdir", "os.system", "os.exec")):
        deeds.append((event, arguments[0]))

sys.addaudithook(watch)
{call}
assert not deeds, deeds
assert not {{"tvm", "longattn.compiler"}} & set(sys.modules)
assert "TVM_FFI_DISABLE_TORCH_C_DLPACK" not in os.environ
"""

# Such a torch would have tvm_ffi compile an add-on when it is imported.
WITHOUT_EXCHANGE_API = """
for owner in torch.Tensor.__mro__:
    for name in {"__dlpack_c_exchange_api__", "__c_dlpack_exchange_api__"} & set(vars(owner)):
        delattr(owner, name)
"""


@pytest.fixture
def start(tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    kept = ("PYTHONPATH", "LD_LIBRARY_PATH", "LONGATTN_KERNELS")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    environment |= {"HOME": str(home), "PATH": str(home)}

    def start(*arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [sys.executable, "-B", *arguments]
        return subprocess.Popen(command, cwd=home, env=environment, text=True, **pipes)

    yield start
    assert not list(home.iterdir())


def test_four_first_calls_at_once_never_compile_print_or_write(start):
    scripts = [WATCHED.format(preparation=p, call=CALL) for p in ("", WITHOUT_EXCHANGE_API)]
    for process in [start("-W", "ignore:Failed to initialize NumPy", "-c", s) for s in scripts * 2]:
        output = process.communicate(timeout=600)[0]
        assert (process.returncode, output) == (0, "")


def test_it_runs_under_a_debugger(start, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import torch\nbreakpoint()\n{CALL}\nprint('the end')")
    steps = "import longattn.runtime._loader as loader\nbreak loader.read_manifest\ncontinue\n"
    process = start(script)
    output = process.communicate(steps + "next\nclear 1\ncontinue\n", timeout=600)[0]
    assert process.returncode == 0, output
    assert "read_manifest()" in output and "the end" in output
