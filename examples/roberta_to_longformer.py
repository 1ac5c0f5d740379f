"""Turn RoBERTa into a Longformer, check it against stock transformers, and fine-tune it.

The text is Python's language reference, unless you name a UTF-8 file.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, LongformerConfig, LongformerForMaskedLM, RobertaForMaskedLM

import longattn.hf

Batch = dict[str, torch.Tensor]

IGNORED_LABEL = -100
SHARED_SETTINGS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "type_vocab_size",
    "layer_norm_eps",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
)


def to_longformer(roberta: Any, length: int, window: int = 512) -> Any:
    """Return a stock Longformer for `length` tokens that sees `window // 2` on each side."""
    reserved = roberta.config.pad_token_id + 1  # RoBERTa's positions start after the padding id.
    length = -(-length // window) * window
    config = LongformerConfig(
        **{name: getattr(roberta.config, name) for name in SHARED_SETTINGS},
        max_position_embeddings=reserved + length,
        attention_window=window,
    )
    weights = {}
    for name, tensor in roberta.state_dict().items():
        name = name.replace("roberta.", "longformer.")
        weights[name] = tensor
        if ".attention.self." in name:  # The global projections start as the ordinary ones.
            projection, kind = name.rsplit(".", 1)
            weights[f"{projection}_global.{kind}"] = tensor

    name = "longformer.embeddings.position_embeddings.weight"
    unused, learned = weights[name][:reserved], weights[name][reserved:]
    weights[name] = torch.cat([unused, learned[torch.arange(length) % len(learned)]])

    longformer: Any = LongformerForMaskedLM(config)
    longformer.load_state_dict(weights)
    return longformer.eval()


def split_into_documents(tokenizer: Any, text: str, length: int) -> torch.Tensor:
    """Return (documents, length) token ids; a remainder is dropped."""
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    count = len(ids) // (length - 2)
    body = ids[: count * (length - 2)].reshape(count, length - 2).long()
    start, end = (
        torch.full((count, 1), i) for i in (tokenizer.bos_token_id, tokenizer.eos_token_id)
    )
    return torch.cat([start, body, end], dim=1)


def mask_tokens(document: torch.Tensor, mask_id: int, seed: int) -> Batch:
    """Hide 15% of a document's tokens, and make its first token global."""
    hidden = torch.rand(document.shape, generator=torch.Generator().manual_seed(seed)) < 0.15
    hidden[[0, -1]] = False
    return {
        "input_ids": document.masked_fill(hidden, mask_id)[None],
        "labels": document.masked_fill(~hidden, IGNORED_LABEL)[None],
        "global_attention_mask": (torch.arange(len(document)) == 0).long()[None],
    }


def masked_loss(model: Any, batch: Batch) -> torch.Tensor:
    """The model's own loss, without its logits for the 85% of tokens that have no label."""
    inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
    states = model.longformer(**inputs).last_hidden_state
    labelled = batch["labels"] != IGNORED_LABEL
    logits = model.lm_head(states[labelled])
    return torch.nn.functional.cross_entropy(logits, batch["labels"][labelled])


def evaluate(title: str, model: Any, batch: Batch) -> float:
    start = time.perf_counter()
    with torch.no_grad():
        loss = float(masked_loss(model.eval(), batch))
    print(f"{title}: held-out loss {loss:.5f} ({time.perf_counter() - start:.1f} s)", flush=True)
    return loss


def fine_tune(model: Any, documents: torch.Tensor, mask_id: int, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)
    model.train()
    for step in range(steps):
        start = time.perf_counter()
        loss = masked_loss(model, mask_tokens(documents[step % len(documents)], mask_id, step + 1))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        print(f"step {step + 1}/{steps}: loss {loss.item():.3f} ({seconds:.1f} s)", flush=True)


def language_reference() -> str:
    from pydoc_data.topics import topics

    chapters = (topics[name] for name in ("objects", "execmodel", "types", "compound"))
    return " ".join(" ".join(chapters).split())  # Undoes the line wrapping and indentation.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--length", type=int, default=4096, help="tokens in a document")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--save", type=Path, help="write the result here, for stock transformers")
    options = parser.parse_args()
    if options.length < 64:
        parser.error(f"--length must be at least 64; got {options.length}.")
    return options


def main() -> None:
    options = parse_arguments()
    torch.manual_seed(0)
    try:
        text = options.file.read_text("utf-8-sig") if options.file else language_reference()
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {options.file} as UTF-8 text: {error}")
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    documents = split_into_documents(tokenizer, text, options.length)
    if len(documents) < 2:
        sys.exit(f"The text must fill two documents of {options.length} tokens. Lower --length.")
    held_out = mask_tokens(documents[0], tokenizer.mask_token_id, seed=0)

    model = to_longformer(RobertaForMaskedLM.from_pretrained(options.model), options.length)
    evaluate("stock", model, held_out)
    longattn.hf.patch(model)
    evaluate("patched", model, held_out)
    fine_tune(model, documents[1:], tokenizer.mask_token_id, options.steps)
    evaluate("fine-tuned", model, held_out)
    if options.save:
        tokenizer.model_max_length = options.length
        tokenizer.save_pretrained(options.save)
        model.save_pretrained(options.save)


if __name__ == "__main__":
    main()
