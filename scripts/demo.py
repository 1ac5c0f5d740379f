"""Encode a long text with ModernBERT, once on longattn's kernels and once on PyTorch's SDPA."""

import argparse
import codecs
import re
import sys
import time
from pathlib import Path
from typing import Any

MODEL = "answerdotai/ModernBERT-base"
DEFAULT_TOKENS = 4096
#: Chapters of the language reference that ship with Python.
DEFAULT_TOPICS = ("objects", "execmodel", "types")
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
DOCUMENT_SIGNATURES = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a Word document or a zip archive",
    b"{\\rtf": "an RTF document",
}


class DemoError(Exception):
    """A problem that the user can fix; the message says how."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a text file's contents, the same whichever system's line ends it has."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DemoError(f"Cannot read {path}: {error.strerror}.") from None
    for signature, kind in DOCUMENT_SIGNATURES.items():
        if data.startswith(signature):
            raise DemoError(f"{path} is {kind}. Export it as plain text first.")
    text = decode(data, encoding, path)
    if "\0" in text:
        raise DemoError(
            f"{path} holds zero bytes, so it is not plain text. If it is UTF-16 without a "
            "byte-order mark, pass --encoding utf-16-le."
        )
    text = re.sub("\r*\n|\r", "\n", text.removeprefix("\ufeff").removesuffix("\x1a")).strip()
    if not text:
        raise DemoError(f"{path} holds no text. Name another file, or none for the default text.")
    return text


def decode(data: bytes, encoding: str | None, path: Path) -> str:
    """Trust a byte-order mark, else expect UTF-8. Single-byte encodings cannot be told apart."""
    marked = (name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark))
    encoding = encoding or next(marked, "utf-8")
    try:
        return data.decode(encoding)
    except LookupError:
        raise DemoError(f"{encoding!r} is not a text encoding. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DemoError(
            f"{path}, line {line}: byte {data[error.start]:#04x} is not valid {encoding}. Name "
            "the file's encoding, for example --encoding cp1252."
        ) from None


def default_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in DEFAULT_TOPICS)


def load(name: str) -> tuple[Any, Any]:
    """Return the tokenizer and the model."""
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return tokenizer, transformers.AutoModel.from_pretrained(name, dtype="float32").eval()
    except (OSError, ValueError) as error:
        raise DemoError(
            f"Cannot load {name}: {str(error).splitlines()[0]}\n"
            "Check the network, or pass --model with a folder that holds the model."
        ) from None


def encode(model: Any, implementation: str, input_ids: Any) -> tuple[Any, float]:
    """Return the last hidden states and the seconds that they took, after a short warm-up."""
    import torch

    import longattn.hf  # noqa: F401  Registers attn_implementation="longattn".

    model.set_attn_implementation(implementation)
    if model.config._attn_implementation != implementation:
        raise DemoError(f"A {type(model).__name__} cannot switch to {implementation}.")
    with torch.inference_mode():
        model(input_ids[:, :64])
        start = time.perf_counter()
        states = model(input_ids).last_hidden_state
        return states, time.perf_counter() - start


def compare(text: str, source: str, model_name: str, tokens: int) -> None:
    print(f"Loading {model_name}", flush=True)
    tokenizer, model = load(model_name)
    limit = model.config.max_position_embeddings
    if tokens > limit:
        raise DemoError(f"{model_name} takes at most {limit} tokens; got --tokens {tokens}.")
    total = len(tokenizer(text).input_ids)
    input_ids = tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt").input_ids
    used = input_ids.shape[1]
    part = f"all {used:,}" if used == total else f"the first {used:,} of {total:,}"
    print(f"Encoding {part} tokens of {source}", flush=True)

    ours, our_seconds = encode(model, "longattn", input_ids)
    print(f"  longattn {our_seconds:7.2f} s", flush=True)
    theirs, their_seconds = encode(model, "sdpa", input_ids)
    print(f"  sdpa     {their_seconds:7.2f} s")
    print(f"longattn is {their_seconds / our_seconds:.2f}x as fast as sdpa, end to end.")
    difference = (ours - theirs).norm() / theirs.norm()
    print(f"Relative difference of the hidden states: {difference:.1e}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--encoding", help="default: by byte-order mark, else UTF-8")
    parser.add_argument(
        "--tokens", type=int, default=DEFAULT_TOKENS, help="at most this many (%(default)s)"
    )
    parser.add_argument("--model", default=MODEL, help="a name or a folder (%(default)s)")
    options = parser.parse_args()
    if options.tokens < 3:
        parser.error(f"--tokens must be at least 3; got {options.tokens}.")
    return options


def main() -> None:
    options = parse_arguments()
    try:
        if options.file is None:
            text, source = default_text(), "Python's language reference"
        else:
            text, source = read_text(options.file, options.encoding), str(options.file)
        compare(text, source, options.model, options.tokens)
    except DemoError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
