"""The kernels' language refuses what would give wrong numbers, and says each formula once."""

import re

import pytest

from longattn._spec.targets import CPU_TARGETS
from longattn.compiler import ir, scoring
from longattn.compiler.build.cpu import lower
from longattn.compiler.build.sources import load_generator
from longattn.compiler.cpu.program import Function, Variable, Workspace, index
from longattn.compiler.cpu.vector import Vectors
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.kernels import cpu_catalogue, cuda_catalogue

TARGET = CPU_TARGETS[-1]
V = Vectors(TARGET)


def on_the_cpu(body):
    with Function("f") as function:
        body(function.tensor("x", "float32", ("rows", "columns")))
    return function.result


def on_cuda(body):
    with cu.Definition("f") as kernel:
        x = cu.tensor("x", cu.sizes("rows columns"), "float32")
        kernel.launch(1, 32)
        body(x)
    return kernel.function


def columns_of(array):
    return array.view(0, array.shape[::-1], array.strides[::-1])


@pytest.mark.parametrize(
    ("build", "body"),
    [
        (on_the_cpu, lambda x: x[0, 0, 0]),
        (on_the_cpu, lambda x: x.at(0).__setitem__((0, 0), 1.0)),
        (on_the_cpu, lambda x: V.load(x, (0, 0, 0))),
        (on_the_cpu, lambda x: V.store(x.at(0), (0, 0), V.splat(0))),
        (on_cuda, lambda x: x[0, 0, 0]),
        (on_cuda, lambda x: x.at(0).load_vector((0, 0), 4)),
    ],
)
def test_too_many_indices(build, body):
    with pytest.raises(IndexError, match="takes as many indices at most"):
        build(body)


def test_a_vector_needs_an_index_for_each_axis():
    with pytest.raises(IndexError, match="an index for each, got 1"):
        on_the_cpu(lambda x: V.load(x, 3))


@pytest.mark.parametrize(
    ("build", "body"),
    [
        (on_the_cpu, lambda x: V.load(columns_of(Workspace().array((8, 8))), (0, 0))),
        (on_the_cpu, lambda x: V.load(x.view(0, (9,), (x.strides[1] * index(2),)), 0)),
        (on_cuda, lambda x: columns_of(cu.shared((8, 8), "float32")).load_vector((0, 0), 4)),
    ],
)
def test_a_vector_across_a_stride_does_not_build(build, body):
    with pytest.raises(ValueError, match="the last stride must be 1"):
        build(body)


@pytest.mark.parametrize(
    ("build", "body"),
    [(on_the_cpu, lambda x: V.load(x.at(1), 0)), (on_cuda, lambda x: x.load_vector((1, 0), 4))],
)
def test_an_argument_that_is_read_by_vectors_has_its_stride_checked(build, body):
    rule = "x is read or written by vectors"
    assert rule in build(body).script()
    assert rule not in build(lambda x: ir.let(x[1, 0])).script()


def test_a_kernel_that_tests_a_stride_itself_takes_any():
    def body(x):
        ir.branch(x.strides[1] == 1, lambda: ir.let(V.load(x, (0, 0))), lambda: ir.let(x[0, 0]))

    assert "by vectors" not in on_the_cpu(body).script()


def test_what_kernels_for_the_first_release_could_do():
    def cpu(x):
        assert ir.dtype_of(Variable(x[0, 0] * 4.0).get()) == "int64"
        x[0, 0] = V.fma(x[0, 1], x[0, 2], x[0, 3])
        V.store(Workspace().array((8, 8)), 24, V.splat(0))

    def cuda(x):
        x.at(0, 0).load_vector((), 4)
        row = x.at(0).shifted(0, (4,))
        row.offset = {row: 8}[row]
        row.load_vector(1, 4)
        with cu.loop(cu.const(0, "int64"), 2**32) as i:
            x[0, i] = 0

    assert "T.fma" in on_the_cpu(cpu).script()
    assert "4294967296" in on_cuda(cuda).script()


def test_outside_a_kernel():
    with pytest.raises(RuntimeError, match="No kernel is being built"):
        ir.loop(3)


def test_one_edit_changes_the_soft_cap_of_every_attention_kernel(monkeypatch):
    marker = 0.8125

    def another_cap(m, score, cap, inverse):
        return score * marker, score * 0.0 + marker

    monkeypatch.setattr(scoring, "soft_cap", another_cap)
    kernels = [(kernel, [TARGET]) for kernel in cpu_catalogue.kernels(TARGET)]
    kernels += [(kernel, []) for kernel in cuda_catalogue.kernels()]
    changed = 0
    for kernel, target in kernels:
        attends = kernel.name.startswith(
            ("tiled", "gather", "decode")
        ) and not kernel.name.startswith(("tiled_statistics", "tiled_merge"))
        if attends and kernel.name.endswith(("_float32", "_float32_32")):
            generate = load_generator(kernel.generator)
            text = generate(kernel.name, *target, **kernel.options, **kernel.tile).script()
            assert str(marker) in text and "tanh" not in text, kernel.name
            changed += 1
    assert changed == 7 + 7


def test_loads_double_the_lanes_of_paired_products():
    """LLVM must not see through the second address. It would then shuffle between the products."""
    target = CPU_TARGETS[0]
    kernel = next(x for x in cpu_catalogue.kernels(target) if x.name == "tiled_forward_float32")
    function = load_generator(kernel.generator)(
        kernel.name, target, **kernel.options, **kernel.tile
    )
    text = lower.llvm_module(function, target).inspect_source("s")
    sources = re.findall(r"vmovs[lh]dup\s+(\S+), %zmm", text)
    assert sources and not any(source.startswith("%") for source in sources)
