"""Draws the attention benchmark's results as an SVG chart.

python -m benchmarks.attention_chart benchmarks/results/attention.json docs/kernels.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.attention_shapes import MLA_SHAPES, SHAPES

WIDTH, LEFT, TOP, ROW = 760, 230, 74, 36
PIXELS_A_FLOOR = 200
OURS, PEER, INK = "#2563eb", "#a8b0bc", "#1f2937"


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{content}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="13" fill="{colour}"/>'


def chart(report: dict[str, Any]) -> str:
    """One pair of bars an MLA shape, each as a multiple of that shape's floor."""
    bottom = TOP + ROW * len(MLA_SHAPES)
    title = f"Paged MLA on an {report['device']}: time of a call, shorter is better"
    marks = [
        text(16, 26, title, 'font-size="15" font-weight="bold"'),
        bar(LEFT, 43, 13, OURS),
        text(LEFT + 19, 54, "pallas_kernels"),
        bar(LEFT + 130, 43, 13, PEER),
        text(LEFT + 149, 54, f"FlashInfer {report['flashinfer-python']}"),
    ]
    for n, name in enumerate(MLA_SHAPES):
        row, shape, y = report["shapes"][name], SHAPES[name], TOP + ROW * n
        keys = f"{'≤ ' * (len(set(shape.lengths)) > 1)}{max(shape.lengths):,}"
        size = f"{len(shape.lengths)} × {keys} keys, {shape.queries} × {shape.heads} heads"
        marks.append(text(LEFT - 10, y + 11, name, 'text-anchor="end" font-weight="bold"'))
        marks.append(text(LEFT - 10, y + 25, size, 'text-anchor="end" font-size="11"'))
        for top, us, colour in ((y, row["us"], OURS), (y + 14, row["flashinfer_us"], PEER)):
            width = PIXELS_A_FLOOR * us / row["floor_us"]
            marks += [
                bar(LEFT, top, width, colour),
                text(LEFT + width + 6, top + 11, f"{us:.0f} µs"),
            ]
    floor = LEFT + PIXELS_A_FLOOR
    marks.append(f'<path d="M{floor} {TOP - 6}V{bottom}" stroke="{INK}" stroke-dasharray="4 3"/>')
    note = "floor: the card's memory bandwidth or matmul rate"
    marks.append(text(floor, bottom + 15, note, 'text-anchor="middle"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" '
            f'font-family="sans-serif" font-size="12" fill="{INK}">',
            '<rect width="100%" height="100%" fill="white"/>',
            *marks,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    args.chart.write_text(chart(json.loads(args.results.read_text())), encoding="utf-8")
