"""Any mask function gives the mask that eager attention gets, and most need no square tensor."""

import random

import pytest
import torch
from transformers import masking_utils as hf

from longattn.hf._attention import attention_forward
from longattn.hf._mask import Mask, build_mask

LENGTH = 24
GENERATOR = torch.Generator().manual_seed(0)
SCATTERED = torch.randint(-1, 3, (2, LENGTH), generator=GENERATOR)
POSITIONS = torch.stack([torch.arange(LENGTH) % 7, torch.arange(LENGTH) % 10])
DOCUMENTS = hf.find_packed_sequence_indices(POSITIONS)
STARTS = torch.tensor([0, 3])


def two_sided(batch, head, query, key):
    distance = query - key
    return ((distance >= 0) & (distance < 4)) | ((distance < 0) & (-distance < 3))


def with_first_keys(batch, head, query, key):
    return (key <= query) & ((key < 2) | (query - key < 3))


SOLVED = {
    "causal": hf.causal_mask_function,
    "all": hf.bidirectional_mask_function,
    "sliding": hf.sliding_window_causal_mask_function(4),
    "nearby": hf.sliding_window_bidirectional_mask_function(3),
    "chunks": hf.chunked_causal_mask_function(5, STARTS),
    "two-sided": two_sided,
    "first keys": with_first_keys,
    "earlier chunks": lambda b, h, q, k: (q // 4 - k // 4 >= 0) & (q // 4 - k // 4 <= 1),
    "prefix": lambda b, h, q, k: (k <= q) | (STARTS[b] + 4 > k),
    "only earlier": lambda b, h, q, k: (k < q - 1) | (k == 0),
    "scattered documents": hf.packed_sequence_mask_function(SCATTERED),
    "scattered blocks": hf.or_masks(hf.causal_mask_function, hf.blockwise_overlay(SCATTERED)),
    "blocks in a window": hf.and_masks(
        hf.or_masks(hf.causal_mask_function, hf.blockwise_overlay(SCATTERED)),
        hf.sliding_window_overlay(5),
    ),
}
UNSOLVED = {
    "parity": lambda b, h, q, k: k % 2 == 0,
    "unequal": lambda b, h, q, k: k != q,
    "negation": lambda b, h, q, k: ~(k > q),
    "order of ids": lambda b, h, q, k: SCATTERED[b, k] <= SCATTERED[b, q],
    "order in documents": lambda b, h, q, k: (
        (SCATTERED[b, k] <= SCATTERED[b, q]) & (DOCUMENTS[b, k] == DOCUMENTS[b, q])
    ),
    "by key": lambda b, h, q, k: SCATTERED[b, k] >= 0,
    "twice the key": lambda b, h, q, k: k + k <= q,
}
#: The queries, their offset, the keys and their offset.
SIZES = [(24, 0, 24, 0), (5, 12, 9, 8), (1, 17, 6, 12), (1, 9, 24, 0), (4, torch.tensor(7), 24, 0)]


def both_masks(function, sizes=SIZES[0], padding=None):
    names = "q_length", "q_offset", "kv_length", "kv_offset"
    options = dict(zip(names, sizes, strict=True))
    options |= {"batch_size": 2, "mask_function": function, "attention_mask": padding}
    return build_mask(**options), hf.eager_mask(**options)


def assert_attends_alike(mask, dense):
    query, key, value = (torch.randn(2, 2, dense.shape[n], 4) for n in (2, 3, 3))
    sinks = torch.randn(2)
    scores = (query @ key.mT / 2).masked_fill(dense != 0, -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(*query.shape[:3], 1)], 3).softmax(3)
    actual, _ = attention_forward(torch.nn.Module(), query, key, value, mask, s_aux=sinks)
    torch.testing.assert_close(actual.transpose(1, 2), weights[..., :-1] @ value)


@pytest.mark.parametrize("name", [*SOLVED, *UNSOLVED])
def test_a_mask_function(name):
    for sizes in SIZES:
        for padding in None, torch.rand(2, LENGTH, generator=GENERATOR) < 0.8:
            mask, dense = both_masks((SOLVED | UNSOLVED)[name], sizes, padding)
            assert isinstance(mask, Mask) == (name in SOLVED)
            assert_attends_alike(mask, dense)
            assert torch.equal(mask + 0, dense)


@pytest.mark.parametrize("name", [name for name in SOLVED if name != "scattered documents"])
def test_a_mask_function_of_packed_positions(name):
    def by_position(b, h, q, k):
        return SOLVED[name](b, h, POSITIONS[b, q], POSITIONS[b, k])

    mask, dense = both_masks(hf.and_masks(by_position, hf.packed_sequence_mask_function(DOCUMENTS)))
    assert isinstance(mask, Mask)
    assert_attends_alike(mask, dense)


def test_unions_and_intersections_of_mask_functions():
    draw = random.Random(0)

    def tree(depth):
        if not depth:
            return draw.choice([*SOLVED.values()])
        return draw.choice([hf.and_masks, hf.or_masks])(
            tree(depth - 1), tree(draw.randrange(depth))
        )

    for _ in range(150):
        assert_attends_alike(*both_masks(tree(draw.choice([1, 2])), draw.choice(SIZES)))


@pytest.mark.parametrize(
    ("name", "window"), [("sliding", (3, 0)), ("nearby", (3, 3)), ("two-sided", (3, 2))]
)
def test_a_window_is_found_however_it_is_written(name, window):
    (part,) = both_masks(SOLVED[name])[0].parts
    assert (part.left, part.right, part.ranges) == (*window, None)


@pytest.mark.parametrize("name", ["sliding", "chunks", "scattered blocks"])
@pytest.mark.parametrize("first", [-1, -5, 3, None])
def test_the_last_queries_need_no_tensor(name, first):
    mask, dense = (x[:, :, first:, :] for x in both_masks(SOLVED[name]))
    assert_attends_alike(mask, dense)
    assert not mask.is_dense()


@pytest.mark.parametrize("sizes", SIZES[:3], ids=str)
def test_joined_keys_need_no_tensor(sizes):
    padding = torch.arange(LENGTH) < torch.tensor([[11], [4]])
    own = both_masks(SOLVED["sliding"], sizes)
    others = both_masks(SOLVED["all"], (sizes[0], 0, LENGTH, 0), padding)
    mask, dense = (torch.cat(pair, dim=-1) for pair in zip(own, others, strict=True))
    assert_attends_alike(mask, dense)
    assert not mask.is_dense()


@pytest.mark.parametrize(
    "use",
    [
        lambda mask, scores: scores + mask,
        lambda mask, scores: mask + scores,
        lambda mask, scores: 1.0 - mask,
        lambda mask, scores: mask[:, :, :, :4],
        lambda mask, scores: mask == 0,
        lambda mask, scores: mask.bool(),
        lambda mask, scores: mask.to(torch.float64),
        lambda mask, scores: torch.cat([scores, mask]),
        lambda mask, scores: torch.nn.functional.scaled_dot_product_attention(*[scores] * 3, mask),
    ],
)
def test_a_mask_acts_as_eagers_tensor(use):
    scores = torch.randn(2, 1, LENGTH, LENGTH)
    assert torch.equal(*(use(mask, scores) for mask in both_masks(SOLVED["sliding"])))


@pytest.mark.parametrize(
    "edit",
    [
        lambda mask: mask.__setitem__((..., 0), 0),
        lambda mask: mask.zero_(),
        lambda mask: mask[:, :, 5:, :].zero_(),
    ],
)
def test_an_edit_in_place_is_not_lost(edit):
    masks = both_masks(SOLVED["sliding"])
    for mask in masks:
        edit(mask)
    assert_attends_alike(*masks)
