"""`BlockSparseLinear` as a module: conversion, checkpoints, and its place in torch's own layers."""

import copy
import io
import itertools

import pytest
import torch
from support import torchscript
from support.blocks import block_mask, bsr, densify, sparse_weight
from support.products import random
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune

from longattn import BlockSparseLinear, block_sparse_linear

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse BSR tensor support is in beta", "ignore:The PyTorch API of nested tensors"
)


def pruned_linear(device, bias=True):
    dense = nn.Linear(12, 6, bias=bias, device=device)
    return prune.custom_from_mask(dense, "weight", block_mask((3, 4), (2, 3)).to(device))


@pytest.mark.parametrize("bias", [True, False])
def test_a_converted_layer_trains_like_the_pruned_one(device, bias):
    dense = pruned_linear(device, bias)
    with torch.no_grad():
        dense.weight_orig.mul_(2)  # `dense.weight` is stale until the next forward.
    sparse = BlockSparseLinear.from_linear(dense, (2, 3))
    assert sparse.blocks.numel() == dense.weight_mask.sum()
    x, target = random(9, 12, device=device), random(9, 6, device=device)
    for layer in dense, sparse:
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.05)
        for _ in range(5):
            optimizer.zero_grad()
            (layer(x) - target).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(sparse(x), dense(x))
    torch.testing.assert_close(sparse.weight.to_dense(), dense.weight)


def test_a_frozen_layer_stays_frozen():
    layer = BlockSparseLinear.from_linear(pruned_linear("cpu").requires_grad_(False).eval(), 1)
    assert not layer.training and not any(each.requires_grad for each in layer.parameters())
    with torch.no_grad():
        assert BlockSparseLinear.from_linear(pruned_linear("cpu"), 1).blocks.requires_grad


def test_a_checkpoint_loads_into_a_layer_that_was_not_pruned(device):
    layer = BlockSparseLinear.from_linear(pruned_linear(device), (2, 3))
    torch.save(layer.state_dict(), file := io.BytesIO())
    fresh = BlockSparseLinear.from_linear(nn.Linear(12, 6, device=device), (2, 3))
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x = random(5, 12, device=device)
    assert torch.equal(fresh(x), layer(x))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert repr(fresh) == repr(layer) and "block_size=(2, 3)" in repr(layer)
    with pytest.raises(RuntimeError, match="size mismatch for blocks"):
        BlockSparseLinear.from_linear(nn.Linear(12, 6), 2).load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match=r"checkpoint's is \(6, 12\).*layer's is \(6, 24\)"):
        BlockSparseLinear.from_linear(nn.Linear(24, 6), (2, 3)).load_state_dict(layer.state_dict())


def test_conversion_refuses_bad_input():
    with pytest.raises(ValueError, match=r"divide the weight's shape \(6, 12\), got 4"):
        BlockSparseLinear.from_linear(nn.Linear(12, 6), 4)
    with pytest.raises(TypeError, match=r"got 2\.0"):
        BlockSparseLinear.from_linear(nn.Linear(12, 6), 2.0)
    with pytest.raises(TypeError, match="got ReLU"):
        BlockSparseLinear.from_linear(nn.ReLU(), 2)
    with pytest.raises(TypeError, match="bias must be a tensor or None, got bool"):
        BlockSparseLinear(sparse_weight(), bias=True)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("densities", [(1, 0.4), (0.4, 1), (0, 1), (1, 0)], ids=str)
def test_training_goes_on_after_loading_another_number_of_blocks(device, densities, mode):
    layer, saved = (BlockSparseLinear(sparse_weight(density=d, device=device)) for d in densities)
    blocks, x = layer.blocks, random(5, 12, device=device)
    loss = layer(x).sum()  # A training loop still holds its last loss.
    loss.backward(retain_graph=True)
    with mode():
        layer.load_state_dict(saved.state_dict())
    for each in layer, saved:
        each(x).square().sum().backward()
    assert layer.blocks is blocks
    assert torch.equal(blocks.grad, saved.blocks.grad)


def test_a_layer_made_in_inference_mode_loads_another_number_of_blocks(device):
    saved, x = BlockSparseLinear(sparse_weight(device=device)), random(5, 12, device=device)
    with torch.inference_mode():
        layer = BlockSparseLinear(sparse_weight(density=1, device=device))
        layer.load_state_dict(saved.state_dict())
        assert torch.equal(layer(x), saved(x))


@pytest.mark.parametrize(
    ("columns", "is_shared"), [([0, 1, 2, 1], True), ([2, 0, 1, 1], False), ([2, 0, 2, 1], False)]
)
def test_the_weight_is_a_valid_tensor_whatever_the_order_of_columns(device, columns, is_shared):
    parts = torch.tensor([0, 3, 4]), torch.tensor(columns), random(4, 2, 3), (4, 9)
    layer = BlockSparseLinear(bsr(*parts).to(device))
    weight = layer.weight
    indices = weight.crow_indices(), weight.col_indices()
    torch.sparse_bsr_tensor(*indices, weight.values(), weight.shape, check_invariants=True)
    torch.testing.assert_close(weight.to_dense().cpu(), densify(*parts))
    assert (weight.values().data_ptr() == layer.blocks.data_ptr()) == is_shared

    x = random(5, 9, device=device)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), layer.blocks)
    for product in linear, block_sparse_linear:
        (got,) = torch.autograd.grad(product(x, layer.weight).square().sum(), layer.blocks)
        torch.testing.assert_close(got, expected)
    with torch.no_grad():
        weight.values().zero_()
    assert not block_sparse_linear(x, weight).any()


def test_the_weight_is_saved_as_a_plain_tensor():
    weight = BlockSparseLinear(sparse_weight()).weight
    torch.save([weight, weight.detach()], file := io.BytesIO())
    for loaded in torch.load(io.BytesIO(file.getvalue()), weights_only=True):
        assert type(loaded) is torch.Tensor
        assert torch.equal(loaded.to_dense(), sparse_weight().to_dense())


def test_a_parameter_made_from_the_weight_gets_a_gradient_of_its_own():
    layer = BlockSparseLinear(sparse_weight())
    parameter, x = nn.Parameter(layer.weight), random(1, 12)
    block_sparse_linear(x, parameter).sum().backward()
    torch.testing.assert_close(parameter.grad, x * block_mask((3, 4), (2, 3)))
    assert isinstance(parameter, nn.Parameter) and layer.blocks.grad is None


def encoders(names, device):
    """Return an encoder with some pruned layers, and a copy in which those are ours."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, device=device)
    dense = nn.TransformerEncoder(layer, 2).eval()
    sparse = copy.deepcopy(dense)
    for name in names:
        pruned = dense.layers.get_submodule(name)
        grid = [size // 4 for size in pruned.weight.shape]
        pruned.weight.data *= block_mask(grid, (4, 4)).to(device)
        sparse.layers.set_submodule(name, BlockSparseLinear.from_linear(pruned, 4))
    return dense, sparse


PLACES = ["0.linear1", "0.linear2", "0.self_attn.out_proj", "1.linear1"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", PLACES)
def test_inside_a_transformer_encoder(device, name, is_padded, mode):
    dense, sparse = encoders([name], device)
    x, real = random(2, 5, 16, device=device), torch.ones(2, 5, dtype=torch.bool, device=device)
    real[1, 3:] = not is_padded
    with mode():
        got, expected = (
            model(x, src_key_padding_mask=~real if is_padded else None) for model in (sparse, dense)
        )
    torch.testing.assert_close(got[real], expected[real])


@pytest.mark.parametrize("name", PLACES[1:3])
def test_training_inside_a_transformer_encoder(device, name):
    dense, sparse = encoders([name], device)
    x, target = random(2, 2, 5, 16, device=device)
    for model in dense, sparse:
        (model.train()(x) * target).sum().backward()
    layer, expected = (
        sparse.layers.get_submodule(name),
        dense.layers.get_submodule(name).weight.grad,
    )
    got = densify(layer.crow_indices, layer.col_indices, layer.blocks.grad, expected.shape)
    torch.testing.assert_close(got, expected * (layer.weight.to_dense() != 0))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize(
    ("tracer", "name"),
    [*itertools.product(["compile", "trace"], PLACES[1:3]), ("export", PLACES[1])],
)
def test_tracing_a_transformer_encoder_for_inference(device, tracer, name):
    dense, sparse = encoders([name], device)
    example, x = random(2, 2, 5, 16, device=device)
    with torch.no_grad():
        if tracer == "compile":
            traced = torch.compile(sparse, backend="aot_eager", fullgraph="out_proj" not in name)
        elif tracer == "export":
            traced = torch.export.export(sparse, (example,)).module()
        else:
            traced = torchscript.trace(sparse, example)
        torch.testing.assert_close(traced(x), dense(x))


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize(
    "norm", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm]
)
def test_a_computed_weight_is_converted_as_it_is_now(norm, trained):
    dense, x = norm(nn.Linear(12, 6)).eval().requires_grad_(trained), random(5, 12)
    with torch.no_grad():
        for parameter in dense.parameters():
            parameter.mul_(2)
        layer = BlockSparseLinear.from_linear(dense, (2, 3))
    torch.testing.assert_close(layer(x), dense(x))
    assert layer.blocks.requires_grad == trained


def test_an_assignment_that_would_be_lost_is_refused():
    layer = BlockSparseLinear(sparse_weight((3, 4), (2, 3)))
    with pytest.raises(RuntimeError, match=r"Write to layer\.blocks"):
        layer.weight.data = layer.weight.data * 2


def test_a_jagged_batch_trains_as_in_a_dense_layer():
    dense = nn.Linear(6, 6)
    samples = [random(5, 6).requires_grad_(), random(2, 6).requires_grad_()]
    found = []
    for layer in dense, BlockSparseLinear.from_linear(dense, (2, 3)):
        x = torch.nested.as_nested_tensor(samples, layout=torch.jagged)
        out = (layer(x) + x).to_padded_tensor(0.0)
        found.append((out, *torch.autograd.grad(out.sin().sum(), [*samples, layer.bias])))
    torch.testing.assert_close(*found)


def test_a_jagged_batch_with_holes_is_refused():
    starts, lengths = torch.tensor([0, 1]), torch.tensor([2, 3])
    x = torch.nested.narrow(random(2, 4, 6), 1, starts, lengths, layout=torch.jagged)
    layer = BlockSparseLinear.from_linear(nn.Linear(6, 6), (2, 3))
    with pytest.raises(ValueError, match=r"holes\. Call x\.contiguous"):
        layer(x)
    torch.testing.assert_close(layer(x.contiguous())[1], layer(x[1]))
