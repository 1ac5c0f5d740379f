"""On another input, a traced model is right or raises."""

import pytest
import torch
from support import models, torchscript

from longattn.hf._attention import attention_forward
from longattn.hf._mask import build_mask

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.")


def outcome(function, example, other):
    traced = torchscript.trace(function, example, check_trace=False)
    torch.testing.assert_close(traced(*example), function(*example))
    try:
        actual = traced(*other)
    except RuntimeError as error:
        assert "torch.jit.trace" in str(error)
        return "raises"
    torch.testing.assert_close(actual, function(*other))
    return "right"


def padded(*lengths):
    return tuple(models.padded_batch(lengths, "right").values())


@pytest.mark.parametrize("family", ["mistral", "modernbert", "longformer"])
def test_a_model_follows_its_padding_and_never_misreads_a_length(family):
    pair = models.patched_and_stock if family == "longformer" else models.ours_and_eager
    model = pair(family)[0].requires_grad_(False)

    def encode(ids, mask):
        return model(ids, attention_mask=mask)[0]

    assert outcome(encode, padded(16, 16), padded(16, 9)) == "right"
    assert outcome(encode, padded(16, 9), padded(24, 5, 11)) in ("right", "raises")


def attend(query, key, mask=None, **options):
    return attention_forward(torch.nn.Module(), query, key, key.flip(3), mask, **options)[0]


def states(*lengths):
    return tuple(torch.randn(1, 2, length, 4) for length in lengths)


def test_a_step_of_decoding_refuses_more_tokens():
    def step(query, key, position):
        sizes = {"batch_size": 1, "q_length": query.shape[2], "kv_length": key.shape[2]}
        return attend(query, key, build_mask(**sizes, q_offset=position))

    at = torch.arange(9)
    assert outcome(step, (*states(1, 9), at[3]), (*states(1, 9), at[5])) == "right"
    assert outcome(step, (*states(1, 9), at[3]), (*states(2, 9), at[3])) == "raises"
    assert outcome(step, (*states(2, 9), at[3]), (*states(2, 9), at[5])) == "right"


def test_a_causal_layer_without_a_mask_refuses_more_tokens():
    def step(query, key):
        return attend(query, key, is_causal=True)

    assert outcome(step, states(1, 9), states(3, 9)) == "raises"


@pytest.mark.parametrize(
    ("bounds", "key_bounds", "expected"),
    [
        ([0, 2, 4, 9], [0, 2, 4, 9], "right"),
        ([0, 3, 9], [0, 4, 9], "raises"),
        ([0, 3, 8], [0, 3, 8], "raises"),
    ],
)
def test_the_bounds_of_documents_are_read_and_checked_again(bounds, key_bounds, expected):
    def step(query, key, of_queries, of_keys):
        return attend(query, key, cu_seq_lens_q=of_queries, cu_seq_lens_k=of_keys)

    example = *states(9, 9), torch.tensor([0, 5, 9]), torch.tensor([0, 5, 9])
    other = *states(9, 9), torch.tensor(bounds), torch.tensor(key_bounds)
    assert outcome(step, example, other) == expected
