import math

import pytest
import torch
from support.blocks import block_mask, bsr, densify, sparse_weight
from support.products import DTYPES, LAYOUTS, assert_close, assert_matches, random
from torch import nn
from torch.nn.functional import linear

from longattn import BlockSparseLinear, block_sparse_linear
from longattn._linear import quick

pytestmark = pytest.mark.filterwarnings("ignore:Sparse BSR tensor support is in beta")


def check(leading, weight, view=lambda x: x):
    """Check the layer, which unlike a sparse tensor hands back its blocks' gradient untouched."""
    options = {"dtype": weight.dtype, "device": weight.device}
    indices = weight.crow_indices(), weight.col_indices()
    bias = random(weight.shape[0], **options)
    layer = BlockSparseLinear(weight, bias)
    assert_matches(
        lambda x, blocks, bias: torch.func.functional_call(
            layer, {"blocks": blocks, "bias": bias}, x
        ),
        lambda x, blocks, bias: linear(x, densify(*indices, blocks, weight.shape), bias),
        view(random(*leading, weight.shape[1], **options)),
        view(weight.values()),
        view(bias[None])[0],
    )


@pytest.mark.emulated
@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(device, dtype, rows):
    check((rows,), sparse_weight((3, 4), (9, 20), dtype=dtype, device=device))


@pytest.mark.parametrize("rows", [1, 8, 33, 100])
@pytest.mark.parametrize("block", [(1, 1), (1, 17), (16, 1), (3, 5), (8, 8), (32, 32), (41, 70)])
def test_block_shapes(device, block, rows):
    check((rows,), sparse_weight((5, 6), block, device=device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [2, 4, 8, 16])
def test_few_rows_and_enough_work_for_the_threads(device, width, dtype):
    check((5,), sparse_weight((8, 400 // width), (24, width), 0.9, dtype=dtype, device=device))


def test_rows_from_0_to_70(device):
    weight = sparse_weight((4, 5), (8, 16), device=device)
    for rows in range(71):
        check((rows,), weight)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("leading", "grid", "block", "density"),
    [
        ((), (3, 4), (2, 3), 0.4),
        ((2, 1, 3), (3, 4), (2, 3), 0.4),
        ((2, 0), (3, 4), (2, 3), 0.4),
        ((40,), (3, 4), (2, 3), 0.0),
        ((40,), (1, 1), (37, 50), 1.0),
        ((17,), (9, 70), (1, 1), 0.7),
    ],
)
def test_unusual_shapes(device, leading, grid, block, density):
    check(leading, sparse_weight(grid, block, density, device=device))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_a_weight_with_no_rows_or_no_columns(device, shape):
    pointers = torch.zeros(shape[0] // 2 + 1, dtype=torch.int64)
    check((40,), bsr(pointers, pointers[:0], torch.zeros(0, 2, 2), shape).to(device))


def test_more_inputs_than_a_panel_holds(device):
    check((40,), sparse_weight((2, 800), (2, 128), 0.01, device=device))


@pytest.mark.emulated
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check((5,), sparse_weight((3, 4), (4, 16), device=device), LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_without_autograd(device, layout):
    weight, view = sparse_weight((3, 4), (4, 16), device=device), LAYOUTS[layout]
    x, bias = random(5, 64, device=device), random(1, 12, device=device)
    out = block_sparse_linear(view(x), weight, view(bias)[0])
    assert torch.equal(out, block_sparse_linear(x, weight, bias[0]))


@pytest.mark.emulated
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_gradients_through_a_sparse_tensor(device, index_dtype):
    weight = sparse_weight(device=device)
    indices = weight.crow_indices().to(index_dtype), weight.col_indices().to(index_dtype)
    assert_matches(
        lambda x, blocks: block_sparse_linear(x, bsr(*indices, blocks, weight.shape)),
        lambda x, blocks: linear(x, densify(*indices, blocks, weight.shape)),
        random(5, 12, device=device),
        weight.values(),
    )


def test_blocks_that_start_at_zero_get_their_gradient(device):
    indices = torch.tensor([0, 2, 3], device=device), torch.tensor([0, 1, 1], device=device)
    assert_matches(
        lambda x, blocks: block_sparse_linear(x, bsr(*indices, blocks, (4, 4))),
        lambda x, blocks: linear(x, densify(*indices, blocks, (4, 4))),
        random(5, 4, device=device),
        torch.zeros(3, 2, 2, device=device),
    )


def test_a_sparse_leaf_gets_a_dense_gradient(device):
    weight, x = sparse_weight(device=device).requires_grad_(), random(1, 12, device=device)
    for _ in range(2):
        block_sparse_linear(x.expand(5, 12), weight).sum().backward()
    assert_close(weight.grad, 10 * x.cpu().double() * block_mask((3, 4), (2, 3)))


def test_repeated_blocks_of_a_leaf_share_one_gradient():
    indices = torch.tensor([0, 3]), torch.tensor([1, 0, 1])
    weight, x = bsr(*indices, random(3, 2, 3), (2, 6)).requires_grad_(), random(1, 6)
    block_sparse_linear(x, weight).sum().backward()
    torch.testing.assert_close(weight.grad, x.expand(2, 6))


@pytest.mark.parametrize("step", [torch.clone, torch.relu, torch.Tensor.double])
def test_a_gradient_passes_through_operations_on_the_sparse_weight(step):
    dense = random(6, 6).requires_grad_()
    weight = step(dense.to_sparse_bsr((2, 3)))
    x = random(5, 6, dtype=weight.dtype)
    outs = block_sparse_linear(x, weight), linear(x, step(dense))
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), dense) for out in outs))


def test_a_computed_weight_has_second_derivatives():
    def product(x, dense):
        return block_sparse_linear(x, dense.to_sparse_bsr((2, 3))).sin()

    inputs = [random(rows, 6, dtype=torch.float64).requires_grad_() for rows in (3, 6)]
    assert torch.autograd.gradgradcheck(product, inputs)


@pytest.mark.parametrize("columns", [[1, 0], [1, 1]])
def test_a_gradient_that_torch_would_misplace_is_refused(columns):
    parts = torch.tensor([0, 2]), torch.tensor(columns), random(2, 2, 3).requires_grad_()
    weight = torch.sparse_bsr_tensor(*parts, (2, 6), check_invariants=False)
    with pytest.raises(ValueError, match="unsorted or repeat"):
        block_sparse_linear(random(5, 6), weight).sum().backward()


def test_a_transposed_bsc_weight(device):
    dense = sparse_weight(device=device).to_dense()
    x = random(5, 12, device=device)
    out = block_sparse_linear(x, dense.T.contiguous().to_sparse_bsc((3, 2)).t())
    assert_close(out, linear(x.cpu().double(), dense.cpu().double()))


def test_unsorted_and_repeated_blocks(device):
    indices = torch.tensor([0, 3, 4]), torch.tensor([2, 0, 2, 1])
    check((5,), bsr(*indices, random(4, 2, 3), (4, 9)).to(device))


@pytest.mark.parametrize("rows", [2, 40])
def test_inputs_that_no_block_meets_are_never_read(device, rows):
    weight, x = sparse_weight(device=device), random(rows, 12, device=device)
    expected = block_sparse_linear(x, weight)
    x[:, 3:6] = math.nan
    assert torch.equal(block_sparse_linear(x, weight), expected)


def test_double_backward(device):
    layer = BlockSparseLinear(sparse_weight(dtype=torch.float64, device=device))
    x = random(3, 12, dtype=torch.float64, device=device).requires_grad_()

    def product(x, blocks):
        return torch.func.functional_call(layer, {"blocks": blocks}, x)

    assert torch.autograd.gradgradcheck(product, (x, layer.blocks))


def test_autocast(device):
    layer = BlockSparseLinear(sparse_weight(device=device), random(6, device=device))
    x = random(5, 12, device=device)
    with torch.autocast(x.device.type, torch.bfloat16):
        out = layer(x)
    out.sum().backward()
    assert layer.blocks.grad.dtype == torch.float32
    assert torch.equal(out, layer.bfloat16()(x.bfloat16()))


@pytest.mark.emulated
@pytest.mark.parametrize("rows", [0, 1, 40])
@pytest.mark.parametrize(
    ("pointers", "columns", "message"),
    [
        ([0, 3, 2, 3], [0, 1, 2], r"must not decrease, got crow_indices\[2\] = 2 after 3"),
        ([0, -(2**63), 2, 3], [0, 1, 2], r"must not decrease, got crow_indices\[1\]"),
        ([1, 1, 2, 3], [0, 1, 2], r"start at 0, got crow_indices\[0\] = 1"),
        ([0, 1, 2, 4], [0, 1, 2], r"length of col_indices, 3, got crow_indices\[3\] = 4"),
        ([0, 1, 2, 3], [0, 4, 2], r"from 0 to 3, got col_indices\[1\] = 4"),
        ([0, 1, 2, 3], [0, 1, -1], r"col_indices\[2\] = -1"),
        ([0, 1, 2, 3], [2**32, 1, 2], r"col_indices\[0\] = 4294967296"),
        ([0, 1, 3], [0, 1, 2], r"crow_indices \(3,\)"),
        ([0, 1, 2, 3], [0, 1], r"col_indices \(2,\)"),
    ],
)
def test_bad_indices_are_refused(device, launches, pointers, columns, message, rows):
    indices = (torch.tensor(values, device=device) for values in (pointers, columns))
    layer = BlockSparseLinear(sparse_weight(device=device))
    layer.blocks = nn.Parameter(torch.ones(3, 2, 3, device=device))
    layer.crow_indices, layer.col_indices = indices
    with pytest.raises(ValueError, match=message):
        layer(torch.ones(rows, 12, device=device))
    assert not launches


@pytest.mark.emulated
def test_edited_indices_are_followed_and_checked(device):
    weight = bsr(torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1, 1, 1), (1, 3)).to(device)
    x = torch.tensor([5.0, 6.0, 7.0], device=device)
    assert block_sparse_linear(x, weight).item() == 5
    weight.col_indices().data[0] = 2
    assert block_sparse_linear(x, weight).item() == 7
    weight.col_indices()[0] = 3
    with pytest.raises(ValueError, match=r"col_indices\[0\] = 3"):
        block_sparse_linear(x, weight)


@pytest.mark.emulated
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("name", ["crow_indices", "col_indices"])
def test_an_edit_that_torch_cannot_see_never_gives_a_number(device, name, rows):
    """The CPU raises. CUDA does not wait for the host, and marks the results with NaN."""
    layer = BlockSparseLinear(torch.ones(2, 2, device=device).to_sparse_bsr(1))
    x = torch.ones(rows, 2, device=device)
    out = layer(x)
    getattr(layer, name).data[1] = 10**9
    for call in lambda: layer(x), lambda: torch.autograd.grad(out.sum(), layer.blocks)[0]:
        try:
            assert call().isnan().any()
        except ValueError as error:
            assert "1000000000" in str(error)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": lambda w: w.to_dense()}, TypeError, "sparse_bsr, got torch.strided"),
        ({"weight": lambda w: w.to_dense().to_sparse_csr()}, TypeError, "got torch.sparse_csr"),
        (
            {"weight": lambda w: w.to_dense().to_sparse_bsc((2, 3))},
            TypeError,
            "got torch.sparse_bsc",
        ),
        ({"weight": lambda w: w.to("meta")}, ValueError, "device, meta, got cpu"),
        ({"weight": lambda w: None}, TypeError, "got NoneType"),
        ({"weight": lambda w: w.to(torch.int32)}, TypeError, "got torch.int32"),
        ({"weight": lambda w: torch.ones(2, 2, 2).to_sparse_bsr(1)}, ValueError, r"\(2, 2, 2\)"),
        ({"x": lambda x: x.T}, ValueError, r"\(\.\.\., 12\) .* got \(12, 5\)"),
        ({"x": lambda x: x[0, 0]}, ValueError, r"got \(\)"),
        ({"x": lambda x: x.tolist()}, TypeError, "x must be a tensor, got list"),
        ({"x": lambda x: x.double()}, TypeError, "got torch.float64"),
        ({"x": lambda x: x.to_sparse()}, TypeError, "torch.sparse_coo"),
        ({"x": lambda x: x.to("meta")}, ValueError, "weight's device, cpu, got meta"),
        ({"bias": lambda b: b[:5]}, ValueError, r"shape \(6,\), got \(5,\)"),
        ({"bias": lambda b: b[:0]}, ValueError, r"shape \(6,\), got \(0,\)"),
        ({"bias": lambda b: b.half()}, TypeError, "bias must be .* got torch.float16"),
        ({"bias": lambda b: 1.0}, TypeError, "bias must be a tensor, got float"),
    ],
)
def test_bad_input_is_refused_before_any_launch(launches, change, error, message):
    arguments = {"x": random(5, 12), "weight": sparse_weight(), "bias": random(6)}
    arguments |= {name: edit(arguments[name]) for name, edit in change.items()}
    with pytest.raises(error, match=message):
        block_sparse_linear(**arguments)
    assert not launches


@pytest.mark.parametrize(("leading", "has_bias"), [((5,), False), ((), True), ((2, 3), True)])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_quick_way_serves_plain_tensors(dtype, index_dtype, leading, has_bias):
    weight = sparse_weight(dtype=dtype)
    indices = weight.crow_indices().to(index_dtype), weight.col_indices().to(index_dtype)
    weight = bsr(*indices, weight.values().mT.contiguous().mT, weight.shape)
    x, bias = (
        random(12, *leading, dtype=dtype).movedim(0, -1),
        random(6, dtype=dtype) if has_bias else None,
    )
    layer = BlockSparseLinear(weight, bias)
    expected = layer(x)
    assert expected.requires_grad
    assert torch.equal(quick.with_sparse_tensor(x, bias, weight), expected)
    with torch.no_grad():
        assert torch.equal(quick.with_parts(x, bias, layer.weight.parts), expected)


@pytest.mark.parametrize(
    ("pointers", "columns", "sizes", "shape"),
    [
        ([0, 1], [0], (1, 2, 2), (4, 4)),
        ([0, 1, 1, 1], [0], (1, 2, 2), (4, 4)),
        ([0, 1, 1], [0], (1, 2, 2), (5, 4)),
        ([0, 1, 1], [0], (1, 2, 3), (4, 4)),
        ([0, 1, 1], [0], (1, 2, 0), (4, 4)),
        ([0, 1, 1], [0], (2, 2, 2), (4, 4)),
        ([], [0], (1, 0, 2), (0, 4)),
    ],
)
def test_a_sparse_tensor_whose_parts_do_not_fit(launches, pointers, columns, sizes, shape):
    weight = bsr(torch.tensor(pointers).long(), torch.tensor(columns), torch.ones(sizes), shape)
    with pytest.raises(ValueError, match="needs blocks that tile it"):
        block_sparse_linear(torch.ones(1, 4), weight)
    assert not launches


def test_the_function_follows_autocast(device):
    weight, x = sparse_weight(device=device), random(5, 12, device=device)
    with torch.autocast(x.device.type, torch.bfloat16):
        out = block_sparse_linear(x, weight)
    assert torch.equal(out, block_sparse_linear(x.bfloat16(), weight.bfloat16()))
