"""Bad arguments raise an error that names the rule and the value."""

import math

import pytest
import torch
from support import oracle
from torch.autograd import forward_ad

import longattn
from longattn import Window

X = torch.zeros(2, 4, 6, 8)
TOKENS = torch.ones(2, 6, dtype=torch.long)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": X.tolist()}, TypeError, "query must be a torch.Tensor, got list"),
        ({"key": X.to_sparse()}, TypeError, "key must be a dense tensor, got torch.sparse_coo"),
        ({"value": X.half()}, TypeError, "all float32.*got.*torch.float16"),
        (dict.fromkeys(["query", "key", "value"], X.double()), TypeError, "got torch.float64"),
        ({"key": X.to("meta")}, ValueError, "one device, got cpu, meta and cpu"),
        ({"query": X[0]}, ValueError, r"\(batch, heads, length, size\), got \(4, 6, 8\)"),
        ({"query": X[:1]}, ValueError, "one batch size"),
        ({"value": X[:, :, :5]}, ValueError, r"must agree.*\(2, 4, 5, 8\)"),
        ({"query": X[..., :3]}, ValueError, r"must agree.*\(2, 4, 6, 3\)"),
        ({"key": X[:, :3], "value": X[:, :3]}, ValueError, "divide the query heads"),
        ({"value": X[..., :1].expand(-1, -1, -1, 577)}, ValueError, "from 1 to 576.*577"),
        ({"value": X[..., :0]}, ValueError, "from 1 to 576"),
        ({"query": X[:, :, :1].expand(-1, -1, 2**30, -1)}, ValueError, "up to 1073741823"),
        ({"pattern": X.bool()}, TypeError, "Graph or BlockSparse, got Tensor"),
        ({"pattern": Window(1, 1, [1, 2])}, ValueError, "per query head, 4, got 2"),
        ({"scale": math.nan}, ValueError, "scale must be finite, got nan"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number, got Tensor"),
        ({"softcap": 0}, ValueError, "softcap must be positive, got 0"),
        ({"dropout_p": 1.0}, ValueError, "at least 0 and below 1, got 1.0"),
        ({"dropout_p": -0.1}, ValueError, "at least 0 and below 1, got -0.1"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a number, got NoneType"),
        ({"q_offset": 1.5}, TypeError, "q_offset must be an integer, got 1.5"),
        ({"q_offset": 2**31}, ValueError, "q_offset must keep.*2147483648"),
        ({"key_mask": TOKENS[:, None]}, ValueError, r"here \(2, 6\), got \(2, 1, 6\)"),
        ({"key_mask": TOKENS.to("meta")}, ValueError, "inputs' device, cpu, got meta"),
        ({"key_mask": TOKENS * -1e4}, ValueError, r"key_mask\[0, 0\] is -10000"),
        ({"global_mask": TOKENS * 2}, ValueError, r"global_mask\[0, 0\] is 2"),
        ({"global_mask": TOKENS, "q_offset": 1}, ValueError, "one of the 6 keys.*position 1"),
        ({"segment_ids": TOKENS, "q_offset": -1}, ValueError, "one of the 6 keys"),
        ({"segment_ids": TOKENS.float()}, TypeError, "integers, got torch.float32"),
        ({"segment_ids": (TOKENS[:, :2], TOKENS)}, ValueError, r"segment_ids\[0\] must have"),
        ({"sinks": torch.ones(3)}, ValueError, r"\(heads,\), here \(4,\), got \(3,\)"),
    ],
)
def test_bad_calls(change, error, message):
    with pytest.raises(error, match=message):
        longattn.attention(**{"query": X, "key": X, "value": X, "pattern": Window(1, 1), **change})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", ["query", "key", "value", "key_mask", "segment_ids", "sinks"])
def test_a_nested_tensor(name):
    call = {"query": X, "key": X, "value": X, "pattern": Window(1, 1)}
    nested = torch.nested.nested_tensor(list(call.get(name, TOKENS)))
    with pytest.raises(TypeError, match=f"{name} must be a dense tensor, got a nested tensor"):
        longattn.attention(**call | {name: nested})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3, -3), ValueError, "right must not be negative, got -3. Use None"),
        ((2.0, 1), TypeError, "left must be an integer, got 2.0"),
        ((True, 1), TypeError, "left must be an integer, got True"),
        ((1, 1, 0), ValueError, "dilation must be at least 1, got 0"),
        ((1, 1, [1, -2]), ValueError, r"dilation\[1\] must be at least 1, got -2"),
        ((1, 1, torch.ones(2)), TypeError, r"dilation\[0\] must be an integer, got 1.0"),
        ((1, 1, []), ValueError, "an entry per head"),
    ],
)
def test_bad_windows(arguments, error, message):
    with pytest.raises(error, match=message):
        Window(*arguments)


def test_derivatives_that_do_not_exist_are_refused():
    query, key, value = oracle.inputs(5)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        longattn.attention(forward_ad.make_dual(query, key), key, value, Window(1, 1))
    out = longattn.attention(query.requires_grad_(), key, value, Window(1, 1))
    (grad,) = torch.autograd.grad(out.sum(), query, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad.sum().backward()
