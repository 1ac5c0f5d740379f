"""Patterns and arrays as the command line gives them: by name, or in a file."""

import argparse
from pathlib import Path

from longattn._cli.readers import arrays, files, kinds, names
from longattn._cli.readers.sized import Sized

__all__ = ["Sized", "add_options", "resolve"]

PATTERN_HELP = f"a {arrays.FORMATS} file, or one of: {'; '.join(names.FORMS)}"


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `resolve` reads."""
    group = parser.add_argument_group("pattern")
    group.add_argument("--length", type=int, help="tokens, unless the file fixes them")
    group.add_argument("--keys", type=int, help="keys, if there are not as many as queries")
    group.add_argument("--as", dest="kind", choices=kinds.KINDS, help="what the file's array is")
    group.add_argument("--entry", metavar="NAME", help="which of the file's arrays to read")
    group.add_argument("--block-size", type=int, help="read the file's mask as a layout of blocks")
    group.add_argument(
        "--causal", action=argparse.BooleanOptionalAction, help="hide later keys in that layout"
    )


def resolve(text: str, options: argparse.Namespace, default_length: int) -> Sized:
    """Return the pattern that `text` names or points to, with the sizes to use it at."""
    request = files.Request(
        options.length,
        options.keys,
        options.kind,
        options.entry,
        options.block_size,
        options.causal,
    )
    path = Path(text).expanduser()
    if not names.is_name(text) and (path.suffix or path.exists()):
        return files.read_pattern(path, request)
    if request != files.Request(options.length, options.keys):
        raise ValueError(
            f"--as, --entry, --block-size and --causal describe a file, got the name {text!r}. "
            "Put a name's settings after its colon, as in bigbird:32,causal=true."
        )
    length = default_length if options.length is None else options.length
    return names.named_pattern(text, length, options.keys)
