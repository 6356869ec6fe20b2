"""Draws a results file as an SVG, and prints its tables as Markdown."""

import argparse
import math
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from benchmarks import tables
from benchmarks.results import Record, Results
from benchmarks.workloads import WORKLOADS

# Mid-tones on no background, which have enough contrast on both white and near-black pages.
TEXT, PEER, CUPOLA = "#737d89", "#8c959f", "#d9600f"
COLUMNS, PANEL_WIDTH, HEADER_HEIGHT, ROW_HEIGHT = 3, 290, 36, 18
LABEL_WIDTH, BAR_WIDTH = 72, 150


def draw(results: Results) -> str:
    """One panel of bars for each workload, each on its own linear scale from zero."""
    panels = {name: bars for name in WORKLOADS if (bars := _bars(results.measured(name)))}
    if not panels:
        raise ValueError("there are no measurements to draw")
    panel_height = ROW_HEIGHT * (max(map(len, panels.values())) + 1) + 20
    width = COLUMNS * PANEL_WIDTH
    height = HEADER_HEIGHT + math.ceil(len(panels) / COLUMNS) * panel_height
    title = escape(f"Microseconds a call on {results.environment['device']}; shorter is better")
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" fill="{TEXT}" font-size="12" '
        'font-family="system-ui, Helvetica, Arial, sans-serif">',
        f"<title>{title}</title>",
        f'<text y="16" font-size="14">{title}</text>',
    ]
    for index, (name, bars) in enumerate(panels.items()):
        row, column = divmod(index, COLUMNS)
        x, y = column * PANEL_WIDTH, HEADER_HEIGHT + row * panel_height
        lines += [f'<g transform="translate({x} {y})">', *_panel(name, bars), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def _bars(measured: dict[str, Record]) -> dict[str, float]:
    records = {
        "Eager": measured.get("eager"),
        "Inductor": measured.get("inductor"),
        "Best peer": tables.best_peer(measured),
        "Cupola": measured.get("cupola"),
    }
    return {label: record["time_us"] for label, record in records.items() if record}


def _panel(name: str, bars: dict[str, float]) -> Iterator[str]:
    yield f'<text y="12" font-size="13" font-weight="700">{name}</text>'
    for row, (label, time) in enumerate(bars.items(), start=1):
        top = row * ROW_HEIGHT + 2
        length = max(BAR_WIDTH * time / max(bars.values()), 1)
        ours = label == "Cupola"
        style = f' fill="{CUPOLA}" font-weight="700"' if ours else ""
        yield f'<text y="{top + 10}"{style}>{label}</text>'
        yield (
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{length:.1f}" height="12" rx="1.5" '
            f'fill="{CUPOLA if ours else PEER}"/>'
        )
        yield (
            f'<text x="{LABEL_WIDTH + length + 5:.1f}" y="{top + 10}"{style}>'
            f"{tables.microseconds(time)}</text>"
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument(
        "results", nargs="?", type=Path, default=Path(__file__).parent / "results" / "h100.json"
    )
    parser.add_argument("--output", type=Path, help="the SVG (default: beside the results)")
    arguments = parser.parse_args(argv)
    try:
        results = Results(arguments.results)
        svg = draw(results)
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.results}: {error}")
    (arguments.output or arguments.results.with_suffix(".svg")).write_text(svg, encoding="utf-8")
    print(tables.summary(results))


if __name__ == "__main__":
    main()
