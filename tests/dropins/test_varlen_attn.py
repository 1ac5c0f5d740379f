"""torch's own `varlen_attn`, on our kernels."""

import pytest
import torch
from support.flash import (
    NAN,
    close,
    dense_packed,
    ints,
    learning,
    on,
    packed,
    stored,
    with_gradients,
)
from torch.nn import attention as torch_attention
from torch.nn.attention import varlen

from longattn.compat import flash_attn as fa

pytestmark = pytest.mark.skipif(torch.__version__ < "2.12", reason="it has these options from 2.12")


@pytest.fixture
def activated():
    assert torch_attention.current_flash_attention_impl() != "longattn"
    fa.activate_for_torch()
    yield
    torch_attention.restore_flash_attention_impl()
    x, bounds = torch.ones(2, 1, 8), ints(0, 2)
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        varlen.varlen_attn(x, x, x, bounds, bounds, 2, 2)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (5, 2)])
def test_varlen_attn_trains_on_the_cpu(activated, window):
    inputs, bounds = packed()
    own, options = learning(on("cpu", inputs)), {"softmax_scale": 0.4, "window_size": window}
    given = {"scale": 0.4, "window_size": window, "return_aux": varlen.AuxRequest(lse=True)}
    got = varlen.varlen_attn(*own, *bounds, 30, 40, **given, enable_gqa=True)
    wanted = dense_packed(*learning(inputs), *bounds, options)
    close(with_gradients(got, own), with_gradients(wanted, inputs))


@pytest.mark.parametrize("paged", [False, True])
def test_varlen_attn_reads_a_cache(activated, paged):
    (q, k, v), bounds = packed()
    held = torch.full((3, 48, 2, 2, 16), NAN)
    held[torch.arange(48) < bounds[1].diff()[:, None]] = torch.stack([k, v], 1)
    caches, given = stored("pages", held) if paged else (held.flatten(0, 1).unbind(1), {})
    given |= {"seqused_k": bounds[1].diff(), "window_size": (-1, 0), "enable_gqa": True}
    out, starts = torch.empty_like(q), None if paged else ints(0, 48, 96, 144)
    varlen.varlen_attn_out(out, q, *caches, bounds[0], starts, 30, 48, **given)
    close([out], dense_packed(q, k, v, *bounds, {"causal": True})[:1])
