"""`python -m longattn tune` with the real compiler and real child processes."""

import functools
import json
import re
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import children
from support.project import BASELINE, CHECKOUT

from longattn import __main__
from longattn._cli.tuner.bench import Bench
from longattn.compiler.build.cache import Cache

EXAMPLE = CHECKOUT / "examples" / "pattern_conv.py"
TUNE = ("-m", "longattn", "tune", f"--target={BASELINE}", "--seconds=0.05", "--threads=1")
VARIABLES = {"LONGATTN_CACHE": str(Cache.default().folder)}
# A background job inherits an ignored SIGINT. Bound now: a fixture replaces `signal.signal`.
HEED_CTRL_C = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)

# The default sleeps, so that the sound candidate wins whatever the machine is doing.
FAULTY = """
TILE = {"mode": "slow"}
SPACE = {"mode": ["slow", "crash", "unwritten", "refused", "hang", "sound"]}

def generate(name, target, mode):
    from tvm.tirx.script import builder as T
    from longattn.compiler.cpu.program import Function, loop

    if mode == "refused":
        raise ValueError("too many registers")
    calls = {"slow": ("usleep", 50_000), "crash": ("raise", 11), "hang": ("sleep", 3600)}
    with Function(name) as function:
        x, out = (function.tensor(each, "float32", ("n",)) for each in ("x", "out"))
        if mode in calls:
            T.evaluate(T.call_extern("int32", *calls[mode]))
        with loop(int(mode == "unwritten"), x.shape[0]) as at:
            out[at] = x[at] * 2.0
    return function.result

def run(x):
    from longattn import runtime
    out = x.new_empty(len(x))
    runtime.kernel("faulty")(x, out)
    return out

def reference(x):
    return 2 * x
"""


def python(folder, *arguments, **options):
    return children.run_python(*arguments, cwd=folder, **VARIABLES, **options)


def interrupt_after(marker, folder, arguments):
    """Run the tuner until it prints `marker`, then press Ctrl-C."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=children.environment(**VARIABLES),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=HEED_CTRL_C,
    ) as tuner:
        lines = []
        for line in tuner.stderr:
            lines.append(line)
            if marker in line:
                tuner.send_signal(signal.SIGINT)
    assert tuner.returncode == 130, "".join(lines)
    return "".join(lines)


@pytest.fixture
def in_this_process(tmp_path, monkeypatch, capsys):
    """Run the tuner's parent here, and return its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name, value in (VARIABLES | {"PYTHONPATH": str(CHECKOUT)}).items():
        monkeypatch.setenv(name, value)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["longattn", *TUNE[2:], *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            __main__.main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_it_needs_no_library_and_tunes_the_kernels_of_the_target(tmp_path):
    flags = "window:8", "--length=64", "--heads=1", "--dtype=bfloat16", "--pass=forward"
    python(tmp_path, *TUNE, *flags, "--trials=1", "-o", "r.json", LONGATTN_KERNELS="missing")
    (name,) = json.loads((tmp_path / "r.json").read_text())["tiles"]
    assert name.startswith("tiled_forward_bfloat16")


def test_failures_take_one_line_each_and_an_interrupted_search_resumes(
    tmp_path, monkeypatch, in_this_process
):
    (tmp_path / "faulty.py").write_text(FAULTY)
    np.savez(tmp_path / "inputs.npz", x=np.arange(5, dtype=np.float32))
    arguments = ("--kernel=faulty.py", "--inputs=inputs.npz", "-o", "r.json")

    first = interrupt_after("[3/5]", tmp_path, TUNE + arguments).splitlines()
    assert first[2:] == [
        "  [1/5] mode=crash: crashed: Segmentation fault",
        "  [2/5] mode=unwritten: wrong result on faulty on inputs.npz: "
        "result 0 at [0] is nan, not 0",
        f"  [3/5] mode=refused: not built: Cannot compile {BASELINE} faulty: "
        f"{tmp_path / 'faulty.py'}, line 10: ValueError: too many registers",
        "Interrupted. Run the same command to resume.",
    ]
    assert not (tmp_path / "r.json").exists()

    def impatient(bench, build, *rest, measure=Bench.measure):
        """Cut the wait short for the hang alone, so that a busy machine fails no other tile."""
        hangs = '"hang"' in (build / "manifest.json").read_text()
        return measure(replace(bench, limit=8) if hangs else bench, build, *rest)

    monkeypatch.setattr(Bench, "measure", impatient)
    status, table, progress = in_this_process(*arguments)
    assert status == 0 and "resuming after 3 of 5" in progress and "mode=crash" not in progress
    assert "[4/5] mode=hang: no answer within 8 s\n" in progress
    assert re.search(r"mode=sound .* chosen\n", table), table
    assert re.search(r"mode=slow .* 1\.00x  default\n", table)
    assert "Segmentation fault" in table

    build = ("kernels", f"--target={BASELINE}", "--kernel=faulty.py", "--only=faulty")
    python(tmp_path, "-m", "longattn.compiler", *build, "--tuning=r.json", "--output=built")
    manifest = json.loads((tmp_path / "built" / "manifest.json").read_text())
    assert "r.json" in manifest["tuning"]
    assert manifest["libraries"][0]["kernels"] == {"faulty": {"mode": "sound"}}


def test_the_example_kernel_is_built_loaded_and_tuned_on_its_own_indices(tmp_path, in_this_process):
    build = ("kernels", f"--target={BASELINE}", f"--kernel={EXAMPLE}", "--only=pattern_conv")
    python(tmp_path, "-m", "longattn.compiler", *build, "--output=built")
    assert "agrees" in python(tmp_path, EXAMPLE, "conv.pt", LONGATTN_KERNELS="built").stdout

    inputs = torch.load(tmp_path / "conv.pt")
    torch.save(inputs | {"x": inputs["x"][..., :3, :21]}, tmp_path / "ragged.pt")
    own = (f"--kernel={EXAMPLE}", "--space=rows=4", "--space=vectors=1")
    *_, progress = in_this_process(*own, "--inputs=conv.pt", "--inputs=ragged.pt")
    assert re.search(r"\[1/1\] rows=4 vectors=1: .* the default's speed", progress)
    record = json.loads((tmp_path / f"tuning-{BASELINE}.json").read_text())
    assert record["measured"]["calls"] == ["pattern_conv on conv.pt", "pattern_conv on ragged.pt"]

    inputs["channels"][5, 2] = 64
    torch.save(inputs, tmp_path / "bad.pt")
    message = "error: channels must be in 0..63, but [5, 2] is 64.\n"
    assert in_this_process(*own, "--inputs=bad.pt") == (1, "", message)


def test_attention_is_tuned_on_the_pattern_in_a_file(tmp_path, in_this_process):
    np.save(tmp_path / "index.npy", np.random.default_rng(0).integers(-1, 90, (90, 5)))
    *_, progress = in_this_process("index.npy", "--pass=backward", "--trials=1", "-o", "r.json")
    assert "the default's speed" in progress
    record = json.loads((tmp_path / "r.json").read_text())
    assert (record["format"], record["target"]) == (1, BASELINE)
    assert list(record["tiles"]) == ["gather_backward_float32"]
    assert record["measured"]["calls"] == [
        "index.npy, read as an index table, float32 1 x 12 x 90 x 64, backward"
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["past_the_end.npy"], "index[1, 2] is 3"),
        (["decreasing.npz"], "indptr[2] = 1"),
        (["window:4", "--length=8", "--space=rows=77"], "--space must choose from"),
        (["--kernel=mine.py"], "--kernel with --inputs"),
    ],
)
def test_bad_input_stops_the_tuner_before_any_build(
    arguments, message, monkeypatch, in_this_process
):
    monkeypatch.setattr(Bench, "build_default", lambda *_: pytest.fail("A build started."))
    np.save("past_the_end.npy", [[0, 1, 2], [0, 1, 3], [0, 1, 2]])
    np.savez("decreasing.npz", indptr=[0, 2, 1, 2], indices=[0, 1])
    status, _, error = in_this_process(*arguments)
    assert status == 1 and message in error
