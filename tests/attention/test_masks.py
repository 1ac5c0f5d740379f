"""What is accepted as a mask, and that the kernels are given no more work than is visible."""

from unittest import mock

import pytest
import torch
from support import oracle
from support.guard import intercepted

import longattn
from longattn import Window, runtime
from longattn._spec.signatures import attention as signatures
from longattn.ops import _masks

SIGNATURES = {
    "tiled_forward": signatures.CPU_TILED_FORWARD,
    "decode": signatures.CPU_DECODE,
    "decode_grouped": signatures.CPU_DECODE_GROUPED,
}


def launches(call):
    """Return the named arguments of each forward launch that a call makes."""
    found, kernel = [], runtime.kernel

    def note(name, arguments):
        names = [each.name for each in SIGNATURES[name.rpartition("_")[0]].arguments]
        found.append(dict(zip(names, arguments, strict=True)))
        kernel(name)(*arguments)

    with intercepted(note):
        call()
    return found


def keys_in_range(launch):
    _, first, end = launch["query_segments"].unbind(-1)
    return (end - first).clamp(min=0)


@pytest.mark.parametrize("name", ["key_mask", "global_mask"])
@pytest.mark.parametrize(("keys", "position"), [(40, 2), (40, 38), (9000, 2), (9000, 8998)])
@pytest.mark.parametrize("packed", [False, True])
def test_decoding_names_a_bad_entry_wherever_it_is(name, keys, position, packed):
    additive = torch.zeros(1, keys)
    additive[0, position] = -1e4
    options = {name: additive, "segment_ids": torch.zeros(1, keys).long() if packed else None}
    with pytest.raises(ValueError, match=rf"{name}\[0, {position}\] is -10000"):
        longattn.attention(*oracle.inputs(1, keys), Window(3, 0), **options)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.uint16, torch.uint32, torch.uint64], ids=str
)
def test_masks_and_ids_of_any_integer_type(dtype):
    inputs, steps = oracle.inputs(40), torch.arange(40)[None]
    options = {"key_mask": steps != 7, "global_mask": steps == 0, "segment_ids": steps // 25}
    converted = {name: mask.to(dtype) for name, mask in options.items()}
    expected = longattn.attention(*inputs, Window(3, 0), **options)
    assert torch.equal(longattn.attention(*inputs, Window(3, 0), **converted), expected)


@pytest.mark.parametrize("marked", [False, True])
def test_padding_that_shares_an_id_widens_no_range(marked):
    steps = torch.arange(640)[None]
    real = steps % 64 < 60
    options = {"key_mask": real, "segment_ids": (steps // 64 + 1) * real}
    options |= {"global_mask": ~real} if marked else {}
    inputs = oracle.inputs(640)
    oracle.check(*inputs, Window(None, 0), **options)
    found = launches(lambda: longattn.attention(*inputs, Window(None, 0), **options))
    assert len(found) == 1 + marked
    assert torch.equal(keys_in_range(found[0]), 60 * real.int())
    assert all(keys_in_range(launch)[~real].eq(0).all() for launch in found[1:])


@pytest.mark.emulated
def test_padding_that_shares_an_id_and_is_not_masked(device):
    steps = torch.arange(1500)[None]
    ids = (steps // 50 + 1) * (steps % 50 < 47)
    inputs = oracle.inputs(1500, heads=1, dtype=torch.bfloat16, device=device)
    oracle.check(*inputs, Window(None, 0), segment_ids=ids)


@pytest.mark.parametrize("ids", [None, torch.zeros(2, 300).long()], ids=["plain", "packed"])
def test_padding_that_is_marked_global_takes_linear_work(ids):
    real = torch.arange(300) < torch.tensor([[300], [20]])
    options = {"key_mask": real, "global_mask": ~real, "segment_ids": ids}
    inputs = oracle.inputs(300, batch=2)
    oracle.check(*inputs, Window(2, 2), **options)
    *_, last = launches(lambda: longattn.attention(*inputs, Window(2, 2), **options))
    assert last["lines"].diff().flatten().tolist() == [0, 64]


@pytest.mark.parametrize("way", ["eager", "exported", "compiled"])
def test_decoding_under_autocast_converts_only_the_window(way):
    class Step(torch.nn.Module):
        def forward(self, query, key, value, real):
            return longattn.attention(query, key, value, Window(99, 0), key_mask=real)

    inputs, step = (*oracle.inputs(1, 5000), torch.arange(5000)[None] % 3 > 0), Step()
    expected = oracle.attention(
        *(x.bfloat16().float() for x in inputs[:3]), Window(99, 0), key_mask=inputs[3]
    )[0]
    if way == "exported":
        step = torch.export.export(step, inputs).module()
    elif way == "compiled":
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(step(*inputs), expected.bfloat16())
        (launch,) = launches(lambda: step(*inputs))
    assert launch["key"].untyped_storage().nbytes() == 2 * 100 * 16 * 2


def test_gradients_reach_a_cache_that_the_operator_converted():
    class Step(torch.nn.Module):
        def forward(self, *inputs):
            return longattn.attention(*inputs, Window(9, 0))

    leaves = [x.requires_grad_() for x in oracle.inputs(3, 50)]
    steps = Step(), torch.export.export(Step(), tuple(leaves)).module()
    with torch.autocast("cpu", torch.bfloat16):
        eager, exported = (torch.autograd.grad(step(*leaves).sum(), leaves) for step in steps)
    torch.testing.assert_close(exported, eager, rtol=2**-7, atol=2**-9)


@pytest.mark.emulated
@pytest.mark.parametrize("queries", [40, 3])
def test_prepared_masks_are_a_copy_that_serves_any_call(queries, device):
    steps = torch.arange(40, device=device).repeat(2, 1)
    tensors = {
        "key_mask": (steps % 7 > 0).long(),
        "global_mask": steps == 38,
        "segment_ids": steps // 25,
    }
    inputs = oracle.inputs(queries, 40, batch=2, device=device)
    expected = longattn.attention(*inputs, Window(3, 0), **tensors)
    fitting, other = (longattn.Masks(**tensors, queries=n) for n in (queries, 7))
    for tensor in tensors.values():
        tensor.zero_()
    assert torch.equal(longattn.attention(*inputs, Window(3, 0), masks=other), expected)
    with mock.patch.object(_masks, "prepare", side_effect=AssertionError):
        assert torch.equal(longattn.attention(*inputs, Window(3, 0), masks=fitting), expected)


def test_bad_prepared_masks():
    inputs, real = oracle.inputs(9), torch.ones(1, 9)
    with pytest.raises(ValueError, match="one of those too"):
        longattn.attention(*inputs, Window(1, 1), masks=longattn.Masks(real), key_mask=real)
    with pytest.raises(TypeError, match=r"must be a longattn\.Masks"):
        longattn.attention(*inputs, Window(1, 1), masks=real)
    with pytest.raises(ValueError, match="key_mask must have shape"):
        longattn.attention(*inputs, Window(1, 1), masks=longattn.Masks(real[:, 1:]))
    with pytest.raises(ValueError, match="only 0 and 1"):
        longattn.Masks(real * 2)


def test_masks_from_inference_mode_serve_training():
    query, key, value = oracle.inputs(9)
    real = torch.arange(9)[None] != 3
    with torch.inference_mode():
        masks = longattn.Masks(real)
    key.requires_grad_()
    given = {"masks": masks}, {"key_mask": real}
    outs = [longattn.attention(query, key, value, Window(2, 2), **x) for x in given]
    assert torch.equal(*(torch.autograd.grad(out.sum(), key)[0] for out in outs))
