"""Compare tiny models of transformers, patched and eager: `python scripts/sweep [NAME...]`."""

import argparse
import collections
import re
import sys
import textwrap
import warnings
from pathlib import Path

import compare
import tiny
import transformers

PAGE = Path(__file__).resolve().parents[2] / "docs" / "transformers.md"
MARKS = "<!-- python scripts/sweep --publish -->", "<!-- end of the sweep -->"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python scripts/sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all that are sparse")
    parser.add_argument("--publish", action="store_true", help=f"then rewrite {PAGE.name}'s list")
    options = parser.parse_args()
    if options.publish and options.names:
        parser.error("--publish lists all architectures. Drop it or the names.")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    verdicts = {}
    for name in options.names or tiny.architectures():
        verdicts[name] = outcome, detail, forms = compare.judge(name)
        print(f"{name:28}{outcome:9}{detail} {sorted(forms) or ''}", flush=True)
    counts = collections.Counter(verdict.outcome for verdict in verdicts.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    if counts[compare.WRONG] or counts[compare.FAILED]:
        sys.exit(1)
    if options.publish:
        between = re.compile(".*".join(map(re.escape, MARKS)), re.DOTALL)
        PAGE.write_text(between.sub(listing(verdicts).join(MARKS), PAGE.read_text()))


def listing(verdicts: dict[str, compare.Verdict]) -> str:
    groups = collections.defaultdict(list)
    for name, (outcome, _, forms) in verdicts.items():
        groups["dense" if "tensor bias" in forms else outcome].append(f"`{name}`")
    titles = {
        compare.EQUAL: "Equal to eager",
        "dense": "Equal to eager, with a dense mask or bias in some layers",
        compare.REFUSED: "Refused by `patch`",
        compare.UNTESTED: "Not compared, for want of a tiny model with inputs",
    }
    paragraphs = [
        f"transformers {transformers.__version__} has {len(verdicts)} such architectures."
    ]
    for group, title in titles.items():
        if names := groups[group]:
            paragraphs.append(
                textwrap.fill(f"**{title} ({len(names)}):** {', '.join(names)}.", 100)
            )
    return "\n" + "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    main()
