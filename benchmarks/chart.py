"""Prints docs/performance.svg, drawn from the tables of docs/performance.md that have a peer."""

import html
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
WIDTH, LEFT, ROW, UNIT = 940, 330, 20, 60  # UNIT is the length of a bar that equals its peer
STYLE = "text{font:13px sans-serif;fill:#1f2328}.peer{fill:#59636e}.title{font-weight:bold}"
RIVALS = "numpy.add", "Warp", "cuda.core", "torch", "llama.cpp"


def comparisons():
    """(table, work, peer, how many times faster ferrule is) for each row with a rival."""
    header = None
    for line in PAGE.read_text().splitlines():
        cells = [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
        header = (header or cells) if line.startswith("|") else None
        if header and (row := dict(zip(header, cells, strict=True))).get("Peer", "").startswith(
            RIVALS
        ):
            ratio = float(cells[-1])
            yield header[0], cells[0], row["Peer"], 1 / ratio if "µs" in row else ratio


def draw():
    def text(x, words, kind="", anchor="start"):
        place = f'x="{x:.0f}" y="{y + 14}" text-anchor="{anchor}"'
        return f'<text {place} class="{kind}">{html.escape(words)}</text>'

    y, last = 8, None
    shapes = [text(LEFT, "Speed as a multiple of the peer's, which is the line", "peer")]
    for table, work, peer, speedup in comparisons():
        if table != last:
            y, last = y + ROW + 10, table
            shapes.append(text(LEFT - 8, table, "title", "end"))
        y += ROW
        length = speedup * UNIT
        shapes += [
            text(LEFT - 8, work, anchor="end"),
            f'<rect x="{LEFT}" y="{y + 2}" width="{length:.0f}" height="15" fill="#54aeff"/>',
            f'<path d="M{LEFT + UNIT} {y}v{ROW}" stroke="#1f2328"/>',
            text(LEFT + max(length, UNIT) + 6, f"{speedup:.2f} × {peer}", "peer"),
        ]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 2 * ROW}">'
    paper = f'<style>{STYLE}</style><rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, paper, *shapes, "</svg>\n"])


if __name__ == "__main__":
    sys.stdout.write(draw())
