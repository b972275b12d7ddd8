"""Turns the table of `bench queries`, on standard input, into an SVG bar chart."""

from __future__ import annotations

import math
import re
import sys

ROW = re.compile(r"^(\w+) +(?:-|[\d.]+) +([\d.]+) +([\d.]+) +[\d.]+ +[\d.]+ +[\d.]+$", re.MULTILINE)
WIDTH, LEFT, RIGHT, TOP, STEP, BAR = 760, 160, 60, 64, 38, 14
SERIES = {"cold cache": "#d9822b", "warm cache": "#2b7bba"}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR}" rx="2" fill="{colour}"/>'


def draw(gains: dict[str, tuple[float, float]]) -> str:
    unit = (WIDTH - LEFT - RIGHT) / math.ceil(max(max(pair) for pair in gains.values()))
    bottom = TOP + STEP * len(gains)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" role="img"',
        ' font-family="system-ui, sans-serif" font-size="13" fill="#24292f">',
        "<title>Times faster than reading the store directly</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="{LEFT}" y="24" font-size="15" font-weight="600">Times faster than reading the store directly</text>',
    ]
    for number, (name, colour) in enumerate(SERIES.items()):
        parts += bar(LEFT + 120 * number, 36, BAR, colour), text(LEFT + 120 * number + 20, 48, name)
    for number, (name, pair) in enumerate(gains.items()):
        top = TOP + STEP * number
        parts.append(text(LEFT - 10, top + BAR + 5, name.replace("_", " "), "end"))
        for y, gain, colour in zip((top, top + BAR + 1), pair, SERIES.values(), strict=True):
            parts += bar(LEFT, y, gain * unit, colour), text(LEFT + gain * unit + 6, y + 12, f"{gain:.1f}×")
    line = f'<path d="M{LEFT + unit:.1f} {TOP - 4}V{bottom}" stroke="#24292f" stroke-dasharray="3 3"/>'
    return "\n".join([*parts, line, text(LEFT + unit, bottom + 16, "direct", "middle"), "</svg>"])


if __name__ == "__main__":
    rows = {name: (float(cold), float(warm)) for name, cold, warm in ROW.findall(sys.stdin.read())}
    if not rows:
        sys.exit("no table of `bench queries` on standard input")
    print(draw(rows))
