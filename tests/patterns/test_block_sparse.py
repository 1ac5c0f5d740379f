"""BlockSparse as a description: layouts, BigBird and checks."""

import itertools

import pytest
import torch

from longattn import BlockSparse

CPU = torch.device("cpu")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("q_offset", [None, 0, -2])
def test_the_mask_follows_the_definition_with_ragged_blocks(causal, q_offset):
    layout = torch.rand(2, 3, 4, generator=torch.Generator().manual_seed(0)) < 0.6
    pattern = BlockSparse(layout, 3, causal=causal)
    mask = pattern.to_dense(7, 11, q_offset=q_offset)
    shift = 4 if q_offset is None else q_offset
    assert mask.shape == (2, 7, 11)
    for h, i, j in itertools.product(range(2), range(7), range(11)):
        assert mask[h, i, j] == (layout[h, i // 3, j // 3] and (not causal or j <= i + shift))
    assert torch.equal(BlockSparse(layout.to_sparse(), 3).layout, layout)


def test_later_edits_of_the_layout_change_nothing():
    layout = torch.eye(3, dtype=torch.bool)
    pattern = BlockSparse(layout, 2)
    layout.fill_(True)
    pattern.layout.fill_(True)
    assert pattern.layout.sum() == 3


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("blocks", [0, 1, 2, 3, 6, 9, 40])
@pytest.mark.parametrize("ends", [0, 1, 2])
def test_bigbird_adds_exactly_the_random_blocks_to_window_and_globals(blocks, ends, causal):
    layout = BlockSparse.bigbird(blocks * 4, 4, global_blocks=ends, heads=2, causal=causal).layout
    at = torch.arange(blocks)
    is_global = (at < ends) | ((at >= blocks - ends) & (not causal))
    allowed = (at <= at[:, None]) | (not causal)
    fixed = (((at - at[:, None]).abs() <= 1) | is_global | is_global[:, None]) & allowed
    assert (layout >= fixed).all() and (layout <= allowed).all()
    free = (allowed & ~fixed).sum(dim=1)
    assert ((layout & ~fixed).sum(dim=2) == free.clamp(max=3)).all()


def test_bigbird_depends_on_its_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (BlockSparse.bigbird(4096, heads=2, seed=s).layout for s in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert not torch.equal(first[0], first[1])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BlockSparse([1, 0], 2), ValueError, r"got \(2,\)"),
        (lambda: BlockSparse([[1, 2]], 2), ValueError, r"layout\[0, 1\] is 2"),
        (lambda: BlockSparse([[1]], 0), ValueError, "block_size must be between 1"),
        (lambda: BlockSparse([[1]], (2, 2)), TypeError, "block_size must be an integer"),
        (lambda: BlockSparse([[1]], 2, causal="no"), TypeError, "causal"),
        (lambda: BlockSparse([[1]], 2).to_dense(3, 2), ValueError, "layout of 2 x 1, got 1 x 1"),
        (lambda: BlockSparse([[1, 1]], 2).to_dense(2, 2), ValueError, "of 1 x 1, got 1 x 2"),
        (lambda: BlockSparse([[[1]]] * 2, 2)._traversal(4, 2, 2, 0, CPU), ValueError, "4, got 2"),
        (lambda: BlockSparse.bigbird(64, window_blocks=2), ValueError, "odd, got 2"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("q_offset", "error"), [(0.5, TypeError), (2**63 - 1, ValueError)])
def test_the_mask_refuses_the_offsets_that_attention_refuses(q_offset, error):
    with pytest.raises(error, match="q_offset must"):
        BlockSparse([[1]], 4, causal=True).to_dense(2, 2, q_offset=q_offset)
