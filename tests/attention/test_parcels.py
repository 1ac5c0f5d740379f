"""Passes that are cut along the batch and the heads."""

from unittest import mock

import pytest
import torch
from support import oracle

import longattn
from longattn import Window, functional
from longattn.ops import _call, _parcels, _traversal
from longattn.ops._backends.cpu import tiled


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3))


def options_for_parcels():
    tokens = torch.arange(3 * 24).view(3, 24)
    picks = torch.randint(24, (3, 2, 24, 5), generator=torch.Generator().manual_seed(0))
    masks = {"key_mask": tokens % 7 > 0, "global_mask": tokens % 11 == 1}
    dilated = Window(3, 2, [1, 2, 3, 1, 1, 2])
    return {
        "masks": (dilated, masks | {"segment_ids": tokens // 10}),
        "offsets": (dilated, {"q_offset": torch.tensor([0, 2, -3])}),
        "layouts": (longattn.BlockSparse(random(6, 3, 3) > 0, 8), {}),
        "picks": (longattn.Select(picks), masks),
        "many picks": (longattn.Select(picks.repeat(1, 1, 1, 13)), masks),
        "ranges": (longattn.Ranges(picks[:1, :1, :, :2], picks[:1, :1, :, 2:4]), {}),
        "picked blocks": (longattn.Select(picks[..., :2] % 3, block=(1, 8)), {}),
        "graph": (longattn.Graph(picks[0, 0]), masks),
        "grid": (longattn.Neighborhood((4, 6), 3), {}),
    }


@pytest.mark.parametrize(("leading", "room"), [((), 1), ((6,), 4), ((3, 1), 1), ((1, 6), 12)])
@pytest.mark.parametrize("case", options_for_parcels())
def test_a_gradient_that_is_taken_in_parcels(case, leading, room, device):
    inputs = oracle.inputs(24, batch=3, heads=6, key_heads=3, device=device)
    (pattern, options), bias = options_for_parcels()[case], random(*leading, 24, 24)
    with mock.patch.object(_parcels, "MOST_CELLS", room * 24 * 24):
        oracle.check(*inputs, pattern, bias=bias, dropout_p=0.3, **options)


def test_a_shared_bias_has_no_gradient_for_every_head_at_once():
    inputs, bias = oracle.inputs(64, batch=4, heads=8), random(64, 64).requires_grad_()
    out = longattn.attention(*inputs, Window(3, 3), bias=bias)
    with (
        mock.patch.object(_parcels, "MOST_CELLS", 2 * bias.numel()),
        mock.patch.object(tiled, "backward", wraps=tiled.backward) as backward,
    ):
        out.sum().backward()
    shapes = [call.args[0]["grad_bias"].shape for call in backward.call_args_list]
    assert shapes == [(1, 2, 64, 64)] * 16


def head_seeds(query, dropout_p):
    """A rank of a DTensor gets such seeds."""
    numbers = torch.arange(query.shape[:2].numel(), device=query.device).view(query.shape[:2])
    return _parcels.advanced(_call.new_seed(query, dropout_p), numbers)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("case", options_for_parcels())
def test_a_seed_for_each_head_drops_what_the_one_seed_does(case, biased, device, monkeypatch):
    monkeypatch.setattr(functional, "new_seed", head_seeds)
    monkeypatch.setattr(_parcels, "MOST_CELLS", 4 * 24 * 24)
    inputs = oracle.inputs(24, batch=3, heads=6, key_heads=3, device=device)
    (pattern, options), bias = options_for_parcels()[case], random(24, 24) if biased else None
    oracle.check(*inputs, pattern, bias=bias, sinks=random(6), dropout_p=0.3, **options)


@pytest.mark.parametrize("tables", [1, 3])
def test_lines_by_block_serve_each_item_its_own_picks(tables, monkeypatch):
    monkeypatch.setattr(functional, "new_seed", head_seeds)
    monkeypatch.setattr(_traversal, "_pays_by_block", lambda *_: True)
    picks = torch.randint(6, (tables, 2, 48, 2), generator=torch.Generator().manual_seed(0))
    picks[1:2] = -1
    pattern = longattn.Select(picks, block=(1, 8))
    oracle.check(*oracle.inputs(48, batch=3, heads=2), pattern, dropout_p=0.3)
