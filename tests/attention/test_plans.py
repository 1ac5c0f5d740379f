"""A repeated call takes a shorter way, which must notice whatever has changed."""

import gc
import weakref

import pytest
import torch
from support import oracle

import longattn
from longattn import Graph, Window

CHANGES = {
    "values": lambda q, k, v, m: (q.flip(2).contiguous(), -k, v + 1, m),
    "mask": lambda q, k, v, m: (q, k, v, None if m is None else ~m),
    "strided mask": lambda q, k, v, m: (q, k, v, None if m is None else m.T.contiguous().T),
    "mask of integers": lambda q, k, v, m: (q, k, v, None if m is None else m.long()),
    "transposed": lambda q, k, v, m: (q.transpose(1, 2).contiguous().transpose(1, 2), k, v, m),
    "strided keys": lambda q, k, v, m: (q, k.mT.contiguous().mT, v, m),
    "shorter cache": lambda q, k, v, m: (
        q,
        k[:, :, 3:],
        v[:, :, 3:],
        None if m is None else m[:, 3:],
    ),
    "narrower values": lambda q, k, v, m: (q, k, v[..., :5], m),
    "fewer key heads": lambda q, k, v, m: (q, k[:, :1], v[:, :1], m),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("pattern", [Window(6, 0), Graph(torch.arange(12).view(4, 3))], ids=repr)
def test_a_call_after_a_similar_one(pattern, change, masked):
    first = *oracle.inputs(4, 20, batch=2), torch.arange(40).view(2, 20) % 3 > 0 if masked else None
    for *inputs, mask in first, first, *[CHANGES[change](*first)] * 2, first:
        with oracle.poisoned():
            results = longattn.attention(*inputs, pattern, key_mask=mask, return_lse=True)
        torch.testing.assert_close(results, oracle.attention(*inputs, pattern, key_mask=mask))
        assert results[0].transpose(1, 2).is_contiguous() != inputs[0].is_contiguous()


def test_a_plan_keeps_no_tensor_of_the_caller_and_no_pattern_alive():
    tensors, graph = (
        [*oracle.inputs(4, 20), torch.ones(1, 20).bool()],
        Graph(torch.ones(4, 1).long()),
    )
    for pattern in Window(5, 0), graph:
        for mask in tensors[3], None:
            longattn.attention(*tensors[:3], pattern, key_mask=mask)
    references = [weakref.ref(x) for x in (*tensors, graph._index.indices)]
    gc.disable()
    try:
        del tensors, graph, pattern
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()
