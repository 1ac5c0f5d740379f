"""A base-size Longformer self-attention layer's training step, patched beside stock."""

from collections.abc import Iterator

import torch
from harness import (
    OURS,
    Call,
    Figure,
    check_agreement,
    memory_share,
    peak_memory,
    speedup,
    time_calls,
)
from transformers import LongformerConfig
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

import longattn.hf

STOCK = "transformers"
WINDOW = 512  # Both sides together.


def run(quick: bool) -> Iterator[Figure]:
    length, heads = (WINDOW, 2) if quick else (4096, 12)
    names = (OURS, STOCK)
    check_agreement({name: training_step(name, length, heads, dropout=0.0) for name in names})
    times = time_calls({name: training_step(name, length, heads) for name in names}, seconds=10)
    case = "Longformer layer, one global token, dropout 0.1, training step"
    yield speedup(case, times, at_least=2)
    ours, stock = (peak_memory(warmed_step, name, length, heads) for name in names)
    yield memory_share(f"{case}, peak memory", ours, stock, at_most=1 / 3)


def training_step(name: str, length: int, heads: int, dropout: float = 0.1) -> Call:
    """Forward and backward through the six projections and the attention between them."""
    torch.manual_seed(0)
    config = LongformerConfig(
        hidden_size=64 * heads,
        num_attention_heads=heads,
        attention_window=[WINDOW],
        attention_probs_dropout_prob=dropout,
    )
    layer = LongformerSelfAttention(config, layer_id=0).train()
    if name == OURS:
        longattn.hf.patch(layer)
    hidden = torch.randn(1, length, config.hidden_size, requires_grad=True)
    seed = torch.randn_like(hidden)
    signs = (torch.arange(length) == 0).float()[None]

    def step() -> tuple[torch.Tensor, ...]:
        (output,) = layer(hidden, signs, signs < 0, signs > 0, True)
        gradients = torch.autograd.grad(output, [hidden, *layer.parameters()], seed)
        # The biases' gradients are computed too. A key's is rounding noise, so none is compared.
        return output.detach(), *(gradient for gradient in gradients if gradient.ndim > 1)

    return step


def warmed_step(name: str, length: int, heads: int) -> Call:
    training_step(name, WINDOW, 1)()
    return training_step(name, length, heads)
