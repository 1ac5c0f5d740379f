"""The example project, built and used from a folder outside the checkout."""

import importlib
import random
import shutil
import sys
from unittest import mock

import pytest
import torch
from support.project import BASELINE, CHECKOUT
from support.targets import runnable_targets

from longattn.compat.longformer import diagonaled_mm
from longattn.compat.pyraformer import graph_mm
from longattn.runtime import _call

BUILD = ("-m", "longattn.compiler", "package", f"--target={runnable_targets()[0]}")
EXAMPLE = ("--kernel=banded.py", "--kernel=graph.py", "--output=myops/_kernels")


@pytest.fixture(scope="module")
def project(python, outside):
    python(outside, *BUILD, *EXAMPLE)
    chosen = "--only=running_sums", "--only=centred", "--only=convolution"
    python(outside, *BUILD, "--kernel=variety.py", *chosen, "--output=others")
    return outside


@pytest.fixture(scope="module")
def packages(project):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project)
        yield importlib.import_module("myops"), importlib.import_module("others")
    for name in [each for each in sys.modules if each.partition(".")[0] in ("myops", "others")]:
        del sys.modules[name]


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def agree(ours, theirs, length, slots, weighted):
    """Compare outputs and gradients. Odd lengths have permuted tensors of batch 1."""
    batch, heads, size = 2 - length % 2, 3, (64, 5, 20)[length % 3]
    inputs = [torch.randn(batch, heads, length, n) for n in (slots if weighted else size, size)]
    inputs = [each.transpose(1, 2) for each in inputs]
    inputs = [(x if length % 2 else x.contiguous()).requires_grad_() for x in inputs]
    outs = [product(*inputs) for product in (ours, theirs)]
    grad = torch.randn(outs[1].shape[::-1]).permute(3, 2, 1, 0)
    actual, expected = ([out, *torch.autograd.grad(out, inputs, grad)] for out in outs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_diagonaled_mm_equals_the_drop_in(packages, weighted, causal):
    torch.manual_seed(0)
    for length in range(1, 71):
        w, d = length % 7 * 2, torch.tensor([1, 2, 5]) if length % 4 else 3
        rest = w, d, weighted, -(length % 5), causal
        agree(
            lambda *inputs, rest=rest: packages[0].diagonaled_mm(*inputs, *rest),
            lambda *inputs, rest=rest: diagonaled_mm(*inputs, *rest),
            length,
            w + 1 if causal else 2 * w + 1,
            weighted,
        )


@pytest.mark.parametrize("weighted", [False, True])
def test_graph_mm_equals_the_drop_in(packages, weighted):
    torch.manual_seed(0)
    for length in range(1, 71):
        table = torch.randint(-2, length, (length, 1 + length % 11), dtype=torch.int32)
        rest = weighted, -(length % 5)
        agree(
            lambda *inputs, t=table, rest=rest: packages[0].graph_mm(*inputs, t, *rest),
            lambda *inputs, t=table, rest=rest: graph_mm(*inputs, t, None, *rest),
            length,
            table.shape[1],
            weighted,
        )


def test_the_projects_own_tests_pass_with_neither_longattn_nor_tvm(python, project):
    hidden = "import sys, pytest; sys.modules.update(longattn=None, tvm=None)"
    run = f"{hidden}; sys.exit(pytest.main(['-q', 'tests']))"
    assert "8 passed" in python(project, "-c", run, LONGATTN_KERNELS="/nowhere").stdout


def test_two_packages_longattn_and_tvm_work_in_one_process(python, project):
    script = """
import torch, others
y = torch.ones(300, 40)
others.kernel("running_sums")(y)
import tvm, myops, longattn
from longattn.compat.longformer import diagonaled_mm
x = torch.randn(1, 99, 2, 8)
torch.testing.assert_close(myops.diagonaled_mm(x, x, 4, 1), diagonaled_mm(x, x, 4, 1))
a = tvm.te.placeholder((300, 40))
twice = tvm.compile(tvm.te.create_prim_func([a, tvm.te.compute(a.shape, lambda i, j: a[i, j] * 2)]))
z = torch.empty(300, 40)
twice(y, z)
others.kernel("running_sums")(z)
assert z[-1].eq(300 * 301).all()
"""
    python(project, "-c", script)


def test_a_rebuild_elsewhere_from_nothing_gives_the_same_bytes(python, project, tmp_path):
    (tmp_path / "cache").mkdir()
    shared = python(project, "-c", "import os; print(os.environ['LONGATTN_CACHE'])").stdout.strip()
    (tmp_path / "cache" / "zig").symlink_to(f"{shared}/zig")  # zig's start-up files take long.
    shutil.copy(project / "variety.py", tmp_path)
    chosen = "--only=convolution", "--only=centred", "--only=running_sums", "--shuffle=1"
    build = *BUILD, "--kernel=variety.py", *chosen, "--output=others", "--jobs=1"
    child = python(tmp_path, *build, LONGATTN_CACHE="cache", PYTHONHASHSEED="7")
    assert "0 cached" in child.stderr
    assert files(tmp_path / "others") == files(project / "others")


def test_the_runtime_is_longattns_own_and_small(project):
    code = {k: v for k, v in files(project / "others").items() if k.endswith(".py")}
    own = {name for name in code if code[name] != (CHECKOUT / "longattn" / name).read_bytes()}
    assert own == {"__init__.py", "runtime/_owner.py"}
    assert "runtime/_cuda.py" in code  # A package with CUDA has the same files.
    assert sum(text.count(b"\n") for text in code.values()) < 500


def test_a_package_makes_the_runtimes_checks_in_its_own_name(project, tmp_path, monkeypatch):
    shutil.copytree(project / "others", tmp_path / "damaged")
    monkeypatch.syspath_prepend(tmp_path)
    damaged = importlib.import_module("damaged")
    for library in (tmp_path / "damaged").rglob("*.so"):
        library.write_bytes(library.read_bytes()[:-1])
    with pytest.raises(damaged.LoadError, match=r"damaged or altered.*Reinstall damaged"):
        damaged.kernel("running_sums")(torch.ones(2, 2))
    with pytest.raises(damaged.LoadError, match=r"damaged has CPU kernels only.*--cuda"):
        damaged.kernel("absent", torch.device("cuda"))
    monkeypatch.setenv("LONGATTN_CPU_TARGET", "absent")
    with pytest.raises(damaged.LoadError, match=f"None of damaged's(.|\n)*{BASELINE}"):
        damaged.kernel("absent")


def centred(x):
    bent = (x - x.mean(0)).tanh()
    return bent.T * bent.max()


def test_an_output_may_be_a_view_and_nothing_around_it_changes(packages):
    x, frame = torch.randn(5, 7), torch.zeros(20, 12)
    packages[1].kernel("centred")(x, frame[0, 0], frame[3:17:2, 1:6])
    torch.testing.assert_close(frame[3:17:2, 1:6], centred(x))
    assert frame.count_nonzero() == 1 + 35


def test_an_input_may_be_expanded_negated_or_the_output_itself(packages):
    kernel, top = packages[1].kernel("centred"), torch.empty(())
    negated = torch.randn(6, 6, dtype=torch.complex64).conj().imag
    for x in (torch.randn(6, 1).expand(6, 6), negated, torch._neg_view(torch.randn(6, 6))):
        kernel(x, top, y := torch.empty(6, 6))
        torch.testing.assert_close(y, centred(x))
    x = torch.randn(40, 40)
    kernel(y := x.clone(), top, y)
    torch.testing.assert_close(y, centred(x))


def test_autograd_sees_that_an_output_has_changed(packages):
    weight, y = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3)
    loss = (weight * y).sum()
    packages[1].kernel("running_sums")(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_call_inside_compiled_code_is_right(packages):
    def step(y):
        packages[1].kernel("running_sums")(y := y + 1)
        return y * 2

    y = torch.randn(9, 4)
    torch.testing.assert_close(torch.compile(step, backend="aot_eager")(y), (y + 1).cumsum(0) * 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda taps, x, w, y: (taps, x, y), TypeError, r"takes \(taps, x, w, y\), got 3"),
        (lambda taps, x, w, y: (taps, x.numpy(), w, y), TypeError, "takes a tensor as x"),
        (lambda taps, x, w, y: (taps, x.double(), w, y), TypeError, r"x\.dtype"),
        (lambda taps, x, w, y: (taps, x, w, y[1:]), ValueError, r"y\.shape\[0\]"),
        (lambda taps, x, w, y: (taps, x, 2**32 + w, y), ValueError, r"taps\.shape\[1\] must be"),
    ],
)
def test_a_wrong_argument_is_named(packages, change, error, message):
    arguments = torch.ones(2, 3), torch.ones(2, 9), 1, torch.empty(9)
    with pytest.raises(error, match=message):
        packages[1].kernel("convolution")(*change(*arguments))


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (lambda frame: (frame[2, 2], frame[:4]), "top and y overlap"),
        (lambda frame: (frame[2, 2], frame[:4].T), "top and y overlap"),
        (lambda frame: (frame[6, 3], frame[::2]), "top and y overlap"),
        (lambda frame: (frame[7, 0], frame[0].expand(4, 4)), "y overlaps itself"),
        (lambda frame: (frame[7, 1], frame[:7, 0].unfold(0, 4, 1)), "y overlaps itself"),
    ],
)
def test_outputs_that_overlap_are_refused_and_left_as_they_were(packages, views, message):
    frame = torch.zeros(8, 4)
    with pytest.raises(ValueError, match=message):
        packages[1].kernel("centred")(torch.randn(4, 4), *views(frame))
    assert not frame.any()


def test_outputs_may_interleave(packages):
    x, frame = torch.randn(4, 4), torch.zeros(8, 4)
    packages[1].kernel("centred")(x, frame[3, 1], frame[::2])
    torch.testing.assert_close(frame[::2], centred(x))
    torch.testing.assert_close(frame[3, 1], (x - x.mean(0)).tanh().max())


def test_an_overlap_is_found_exactly_whatever_the_strides():
    memory, draw = torch.empty(800, dtype=torch.uint8), random.Random(0)
    for _ in range(1000):
        views, addresses = [], []
        for dtype in draw.choices([torch.int8, torch.half, torch.float], k=draw.randint(1, 2)):
            rank = draw.randint(0, 3)
            sizes, strides = draw.choices(range(4), k=rank), draw.choices(range(12), k=rank)
            layout = sizes, strides, draw.randrange(30)
            views.append(memory.view(dtype).as_strided(*layout))
            places = torch.arange(800).view(-1, dtype.itemsize)
            addresses += places[torch.arange(200).as_strided(*layout)].flatten().tolist()
        assert _call._overlap(*views) == (len(set(addresses)) < len(addresses))


def test_looking_for_an_overlap_costs_nothing_for_the_gap_between_two_outputs():
    memory = torch.empty(2**20)
    woven, far = memory.as_strided((3, 2), (2, 3)), memory[-4:]
    with mock.patch.object(torch, "zeros", wraps=torch.zeros) as zeros:
        assert not _call._overlap(woven, far)
    assert [call.args for call in zeros.call_args_list] == [(8 * memory.itemsize,)]
