"""Draws docs/speed.svg from the ratios in the first table of docs/performance.md."""

import html
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WIDTH, LEFT, TOP, BAR, GAP = 760, 330, 56, 16, 16
COLOURS = ("#2f6fb3", "#d9822b")


def read_table() -> tuple[list[str], list[tuple[str, list[float]]]]:
    """The headings of the columns with ratios in bold, and each row's name and ratios."""
    text = (DOCS / "performance.md").read_text()
    table = next(block for block in text.split("\n\n") if block.startswith("|"))
    headings, _, *rows = (line.strip("|").split("|") for line in table.splitlines())
    ratio = re.compile(r"\*\*([\d.]+)x\*\*")
    names = [name for name, cell in zip(headings, rows[0], strict=True) if ratio.search(cell)]
    return names, [(row[0], [float(one) for one in ratio.findall("|".join(row))]) for row in rows]


def label(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{html.escape(words.strip())}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def main() -> None:
    names, rows = read_table()
    unit = (WIDTH - LEFT - 60) / max(max(ratios) for _, ratios in rows)
    bottom = TOP + len(rows) * (len(names) * BAR + GAP)
    parts = [label(12, 24, "Training speed, as a multiple of the peer's")]
    for index, name in enumerate(names):
        x = LEFT + 130 * index
        parts += [bar(x, 12, BAR, COLOURS[index]), label(x + BAR + 6, 24, name)]
    for place, (name, ratios) in enumerate(rows):
        top = TOP + place * (len(names) * BAR + GAP)
        parts.append(label(LEFT - 10, top + BAR + 3, name, "end"))
        for index, ratio in enumerate(ratios):
            y = top + index * BAR
            parts.append(bar(LEFT, y, ratio * unit, COLOURS[index]))
            parts.append(label(LEFT + ratio * unit + 6, y + 12, f"{ratio:.1f}x"))
    peer = f'<path d="M{LEFT + unit:.0f} {TOP - 8}V{bottom}" stroke="#333" stroke-dasharray="3"/>'
    parts += [peer, label(LEFT + unit, bottom + 16, "peer", "middle")]
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>'
    )
    (DOCS / "speed.svg").write_text("\n".join([start, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
