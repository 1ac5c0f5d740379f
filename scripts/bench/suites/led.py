"""How a base-size LED encoder's peak memory grows from 4096 to 16,384 tokens."""

from collections.abc import Iterator

import torch
from harness import Call, Figure, memory_share, peak_memory
from transformers import LEDConfig
from transformers.models.led.modeling_led import LEDEncoder

import longattn.hf

#: allenai/led-base-16384's sizes. Without gradients, the peak does not depend on the depth.
BASE = {"d_model": 768, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
SMALL = {"d_model": 128, "encoder_attention_heads": 2, "encoder_ffn_dim": 512}
LAYERS = 2


def run(quick: bool) -> Iterator[Figure]:
    sizes, short, long = (SMALL, 1024, 4096) if quick else (BASE, 4096, 16384)
    ours_short, ours_long = (peak_memory(encoding, sizes, n, True) for n in (short, long))
    case = f"Patched LED encoder ({LAYERS} layers, forward), peak memory at {long:,} tokens"
    yield memory_share(f"{case} against {short}", ours_long, ours_short, at_most=4.5)
    if not quick:
        stock_long = peak_memory(encoding, sizes, long, False)
        yield memory_share(f"{case} against stock", ours_long, stock_long)


def encoding(sizes: dict[str, int], length: int, patched: bool) -> Call:
    settings = {**sizes, "encoder_layers": LAYERS, "attention_window": 1024, "vocab_size": 1000}
    encoder = LEDEncoder(LEDConfig.from_dict(settings)).eval()
    if patched:
        longattn.hf.patch(encoder)

    @torch.no_grad()
    def encode(tokens: int = length) -> torch.Tensor:
        ids = torch.randint(3, 1000, (1, tokens))
        is_global = (torch.arange(tokens) == 0).long()[None]
        return encoder(ids, global_attention_mask=is_global).last_hidden_state

    encode(1024)
    return encode
