"""Write the figures into docs/."""

import re
from collections import defaultdict

from harness import store
from harness.store import Record

PAGE = store.ROOT / "docs" / "performance.md"
IMAGES = store.ROOT / "docs" / "images"


def publish(records: dict[str, Record]) -> None:
    page = _fill(PAGE.read_text(), "hardware", hardware(records))
    for marker in re.findall(r"<!-- begin (suites: .*?) -->", page):
        page = _fill(page, marker, summary(records, marker.split()[1:]))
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
    usual, *others = sorted(machines, key=lambda machine: -len(machines[machine]))
    exceptions = (f"{', '.join(machines[machine])}: on {machine}." for machine in others)
    return "\n".join([f"Measured on {usual}.", *exceptions])


def summary(records: dict[str, Record], suites: list[str]) -> str:
    """Return the page's table: a row for each case, and a column for each instruction set."""
    cells: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in (name for suite in suites for name in (suite, suite + store.AVX2)):
        for figure in records[name].figures if name in records else ():
            text = f"**{figure.result}**" if figure.loses else figure.result
            if figure.loses or not figure.minor:
                column = "Held to AVX2" if name.endswith(store.AVX2) else "Result"
                cells[figure.case][column].append(text + f" as {figure.peer}" * bool(figure.peer))
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = [[case, *("; ".join(row[x]) for x in columns)] for case, row in cells.items()]
    return _markdown(["Case", *columns], rows)


def table(records: dict[str, Record]) -> str:
    """Return every figure, with its measurements and any target."""
    rows = []
    for name, record in records.items():
        for figure in record.figures:
            verdict = figure.verdict if figure.verdict in ("", "met") else f"**{figure.verdict}**"
            rows.append(
                [f"`{name}`", figure.case, figure.result, figure.target, verdict, figure.detail]
            )
    return _markdown(["Suite", "Case", "Result", "Target", "Verdict", "Measurements"], rows)


def _markdown(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def _fill(page: str, marker: str, text: str) -> str:
    begin, end = f"<!-- begin {marker} -->", "<!-- end -->"
    page, count = re.subn(f"{begin}.*?{end}", lambda _: f"{begin}\n{text}\n{end}", page, flags=re.S)
    if not count:
        raise ValueError(f"{PAGE} must hold the lines {begin} and {end}. Put them back.")
    return page
