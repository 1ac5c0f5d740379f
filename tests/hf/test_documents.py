"""A document between the bounds of `cu_seq_lens_q` attends as it does alone."""

import pytest
import torch
from transformers import masking_utils as hf

from longattn.hf._attention import attention_forward
from longattn.hf._mask import build_mask

LENGTH = 24
BOUNDS = torch.tensor([0, 7, 7, 18, LENGTH])
CHUNKS = hf.chunked_causal_mask_function(5, torch.tensor([0]))
BLOCKS = hf.blockwise_overlay(torch.tensor([[-1] * 9 + [0] * 4 + [-1] * 11]))
APART = hf.packed_sequence_mask_function(
    torch.bucketize(torch.arange(LENGTH), BOUNDS, right=True)[None]
)
BY_POSITION = {
    "sliding": hf.sliding_window_causal_mask_function(4),
    "two-sided": lambda b, h, q, k: ((k <= q) & (q - k < 4)) | ((k > q) & (k - q < 3)),
    "two windows": lambda b, h, q, k: (k <= q) & ((q - k < 2) | (q - k > 4)),
    "first keys": lambda b, h, q, k: (k <= q) & ((k < 2) | (q - k < 3)),
    "chunks": CHUNKS,
    "earlier chunks": lambda b, h, q, k: (q // 4 - k // 4 >= 0) & (q // 4 - k // 4 <= 1),
}


def attend(states, mask, bounds=None):
    options = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    return attention_forward(torch.nn.Module(), *states, mask, **options)[0]


def one_row(length, function=hf.causal_mask_function, **options):
    sizes = {"batch_size": 1, "q_length": length, "kv_length": length}
    return build_mask(**sizes, mask_function=function, **options)


def one_by_one(states, function, bounds=BOUNDS):
    documents = states.split(bounds.unique().diff().tolist(), 3)
    return torch.cat([attend(x, one_row(x.shape[3], function)) for x in documents], 1)


@pytest.fixture
def states():
    return torch.randn(3, 1, 2, LENGTH, 4)


@pytest.mark.parametrize("function", BY_POSITION.values(), ids=BY_POSITION)
def test_positions_restart_at_the_bounds(states, function):
    mask, alone = one_row(LENGTH, function), one_by_one(states, function)
    for _ in "the first layer", "a later one":
        torch.testing.assert_close(attend(states, mask, BOUNDS), alone)


@pytest.mark.parametrize("lengths", [[24], [7, 17], [7, 11, 6], [3, 9, 12]], ids=str)
@pytest.mark.parametrize("function", BY_POSITION.values(), ids=BY_POSITION)
def test_position_ids_may_restart_at_other_places(states, function, lengths):
    """Under a tracer, transformers looks positions up even if they never restart."""
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    packed = hf.and_masks(
        lambda b, h, q, k: function(b, h, positions[b, q], positions[b, k]),
        hf.packed_sequence_mask_function((positions == 0).cumsum(1)),
    )
    cuts = torch.cat([BOUNDS, torch.tensor(lengths).cumsum(0)])
    alone = one_by_one(states, function, cuts)
    torch.testing.assert_close(attend(states, one_row(LENGTH, packed), BOUNDS), alone)


def test_chunks_restart_beside_ids_that_do_not_move_them(states):
    mask = one_row(LENGTH, hf.and_masks(CHUNKS, APART))
    torch.testing.assert_close(attend(states, mask, BOUNDS), one_by_one(states, CHUNKS))


def test_ranges_from_a_table_stay_where_they_are(states):
    last = (torch.arange(LENGTH) | 3)[None]

    def function(b, h, q, k):
        return k <= last[b, q]

    apart = one_row(LENGTH, hf.and_masks(function, APART))
    found = attend(states, one_row(LENGTH, function), BOUNDS)
    torch.testing.assert_close(found, attend(states, apart))


def test_blocks_in_a_window_need_no_restart(states):
    function = hf.or_masks(hf.causal_mask_function, BLOCKS)
    masks = one_row(LENGTH, function), one_row(LENGTH, function, q_offset=torch.tensor(0))
    torch.testing.assert_close(*(attend(states, mask, BOUNDS) for mask in masks))


def test_chunks_with_blocks_are_refused(states):
    with pytest.raises(ValueError, match="both chunks and blocks"):
        attend(states, one_row(LENGTH, hf.or_masks(CHUNKS, BLOCKS)), BOUNDS)


def padded_at(*places):
    return one_row(
        LENGTH, CHUNKS, attention_mask=torch.tensor([[n not in places for n in range(LENGTH)]])
    )


@pytest.mark.parametrize("place", [0, 7])
def test_chunks_with_left_padding_are_refused(states, place):
    with pytest.raises(ValueError, match="chunks and left padding"):
        attend(states, padded_at(place), BOUNDS)


def test_each_document_may_end_in_padding(states):
    mask = padded_at(6, 16, 17, 23)
    found, alone = attend(states, mask, BOUNDS), one_by_one(states, CHUNKS)
    torch.testing.assert_close(found[mask.key_mask], alone[mask.key_mask])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_used_again_sees_edited_bounds(mode):
    with mode():
        states, bounds, used = torch.randn(3, 1, 2, 9, 4), torch.tensor([0, 5, 9]), one_row(9)
        attend(states, used, bounds)
        bounds[1] = 2
        assert torch.equal(*(attend(states, x, bounds) for x in (used, one_row(9))))
