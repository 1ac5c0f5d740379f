"""The sets of flash-attn's options that its tests run under."""

import pytest
import torch

OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.4, "softcap": 2.0},
    "window": {"window_size": (5, 2), "alibi_slopes": (4,)},
    "own-slopes": {"causal": True, "window_size": (20, 9), "alibi_slopes": (3, 4)},
}


@pytest.fixture(params=OPTIONS)
def options(request):
    chosen = OPTIONS[request.param]
    return {name: torch.rand(x) if name == "alibi_slopes" else x for name, x in chosen.items()}
