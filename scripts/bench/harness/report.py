"""Write the figures into docs/."""

import re
from collections import defaultdict

from harness import store
from harness.store import Record

PAGE = store.ROOT / "docs" / "performance.md"
IMAGES = store.ROOT / "docs" / "images"


def publish(records: dict[str, Record]) -> None:
    page = _fill(PAGE.read_text(), "hardware", hardware(records))
    page = _fill(page, "figures", table(records))
    if curves := [panel for record in records.values() for panel in record.curves]:
        from harness import plots  # Only publishing needs matplotlib.

        plots.draw(curves, IMAGES)
    PAGE.write_text(page)
    store.save(store.PUBLISHED, records)
    print(f"Published {', '.join(records)} in {PAGE.relative_to(store.ROOT)}.")


def hardware(records: dict[str, Record]) -> str:
    machines = defaultdict(list)
    for name, record in records.items():
        machines[record.hardware].append(f"`{name}`")
    if len(machines) == 1:
        return f"Measured on {next(iter(machines))}."
    return "\n".join(f"- {', '.join(names)}: {machine}." for machine, names in machines.items())


def table(records: dict[str, Record]) -> str:
    rows = [["Suite", "Case", "Result", "Target", "Verdict", "Measurements"], ["---"] * 6]
    for name, record in records.items():
        for figure in record.figures:
            verdict = figure.verdict if figure.verdict in ("", "met") else f"**{figure.verdict}**"
            rows.append(
                [f"`{name}`", figure.case, figure.result, figure.target, verdict, figure.detail]
            )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _fill(page: str, marker: str, text: str) -> str:
    begin, end = f"<!-- begin {marker} -->", f"<!-- end {marker} -->"
    page, count = re.subn(f"{begin}.*{end}", lambda _: f"{begin}\n{text}\n{end}", page, flags=re.S)
    if not count:
        raise ValueError(f"{PAGE} must hold the lines {begin} and {end}. Put them back.")
    return page
