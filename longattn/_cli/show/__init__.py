"""`python -m longattn show`: draw a pattern, with its density."""

import argparse
import shutil
import sys
from pathlib import Path

from longattn._cli import readers
from longattn._cli.show import drawing
from longattn._cli.show.coverage import Coverage, coverage
from longattn.patterns._indices import whole

DEFAULT_LENGTH = 1024
_PNG_SIZE = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", help=readers.PATTERN_HELP)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.png", help="write a PNG")
    parser.add_argument("--size", type=int, help="columns of the terminal, or pixels of the PNG")
    parser.add_argument("--head", type=int, default=0, help="the head to draw, if heads differ")
    readers.add_options(parser)


def run(options: argparse.Namespace) -> int:
    try:
        _show(options)
    except (TypeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _show(options: argparse.Namespace) -> None:
    if options.output and options.output.suffix.lower() != ".png":
        raise ValueError(f"--output must end in .png, got {options.output}. Rename it.")
    sized = readers.resolve(options.pattern, options, DEFAULT_LENGTH)
    if options.head < 0 or 1 < sized.heads <= options.head:
        raise ValueError(f"--head must be from 0 to {sized.heads - 1}, got {options.head}.")
    if options.size is not None and whole("--size", options.size, least=2) > 4096:
        raise ValueError(f"--size must be at most 4096, got {options.size}.")
    draw = _write_png if options.output else _print_text
    cells = draw(sized, options)
    head = f", head {options.head} of {sized.heads}" if sized.heads > 1 else ""
    print(f"{sized.origin}{head}: {sized.queries:,} queries (down) x {sized.keys:,} keys (across)")
    print(
        f"density {100 * cells.pairs / (sized.queries * sized.keys):.3g}%: {cells.pairs:,} visible "
        f"pairs, {cells.pairs / sized.queries:,.1f} per query"
    )


def _print_text(sized: readers.Sized, options: argparse.Namespace) -> Coverage:
    width = options.size or max(min(shutil.get_terminal_size().columns, 64), 2)
    rows, columns = _fit(sized, width)
    # A character is twice as high as it is wide.
    repeat = 2 if 2 * max(rows, columns) <= width else 1
    cells = coverage(sized, options.head, rows if repeat == 2 else -(-rows // 2), columns)
    print(drawing.text(cells.shares, repeat, sys.stdout.encoding or "ascii"))
    return cells


def _write_png(sized: readers.Sized, options: argparse.Namespace) -> Coverage:
    size = options.size or _PNG_SIZE
    rows, columns = _fit(sized, size)
    cells = coverage(sized, options.head, rows, columns)
    try:
        options.output.write_bytes(drawing.png(cells.shares, size // max(rows, columns)))
    except OSError as error:
        raise ValueError(f"Cannot write {options.output}: {error.strerror}.") from None
    return cells


def _fit(sized: readers.Sized, size: int) -> tuple[int, int]:
    """Return at most `size` rows and columns, in the pattern's proportions."""
    longest = max(sized.queries, sized.keys, size)
    return -(-sized.queries * size // longest), -(-sized.keys * size // longest)
