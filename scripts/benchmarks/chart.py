"""Draws the ratios that `benchmarks.whole` saved: python -m benchmarks.chart RATIOS.json CHART.svg."""

import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

LEFT, PER_UNIT, LOWEST, HIGHEST = 400, 400, 0.9, 1.8
BAR, GAP, TOP = 7, 12, 44
COLOURS = ("#0b5394", "#6fa8dc", "#b45f06", "#f6b26b")


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def place(ratio: float) -> float:
    return LEFT + (ratio - LOWEST) * PER_UNIT


def chart(settings: list[str], ratios: dict[str, list[float]]) -> Iterator[str]:
    """Bars start at 1, which is no gain."""
    row = BAR * len(settings) + GAP
    width, bottom = place(HIGHEST) + 30, TOP + row * len(ratios)
    font = 'font-family="sans-serif" font-size="13"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {bottom + 26}" {font}>'
    yield box(0, 0, width, bottom + 26, "white")
    for index, (setting, colour) in enumerate(zip(settings, COLOURS, strict=True)):
        yield box(90 + 165 * index, 12, 11, 11, colour) + text(106 + 165 * index, 22, setting)
    for tenths in range(round(LOWEST * 10), round(HIGHEST * 10) + 1):
        yield box(place(tenths / 10), TOP - 6, 1, bottom - TOP + 4, "#333" if tenths == 10 else "#ddd")
        yield text(place(tenths / 10), bottom + 14, f"{tenths / 10:.1f}x", "middle")
    for index, (work, each) in enumerate(ratios.items()):
        yield text(LEFT - 10, TOP + row * index + (row - GAP) / 2 + 4, work, "end")
        for bar, (ratio, colour) in enumerate(zip(each, COLOURS, strict=True)):
            yield box(
                place(min(1, ratio)),
                TOP + row * index + BAR * bar,
                abs(ratio - 1) * PER_UNIT,
                BAR - 1,
                colour,
            )
    yield "</svg>"


if __name__ == "__main__":
    Path(sys.argv[2]).write_text("\n".join(chart(**json.loads(Path(sys.argv[1]).read_text()))) + "\n")
