"""Prints docs/performance.svg, drawn from the tables of docs/performance.md that have a peer."""

import html
import math
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
WIDTH, LEFT, ROW = 1100, 380, 20
DECADE = 150  # the length of a bar that is ten times faster or slower than its peer
FASTER, SLOWER = "#54aeff", "#fb8f44"
STYLE = "text{font:13px sans-serif;fill:#1f2328}.peer{fill:#59636e}.title{font-weight:bold}"
YARDSTICKS = "Unwrap", "ferrule"  # baselines in a "Peer" column, which are not charted


def comparisons():
    """Yields (table, work, peer, ferrule's speedup) for each row that has a peer."""
    header = None
    for line in PAGE.read_text().splitlines():
        cells = [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
        header = (header or cells) if line.startswith("|") else None
        row = dict(zip(header, cells, strict=True)) if header else {}
        peer = row.get("Peer", "").strip(":-")
        if cells != header and peer and not peer.startswith(YARDSTICKS):
            ratio = float(cells[-1])
            yield header[0], cells[0], peer, 1 / ratio if "µs" in row else ratio


def draw():
    def text(x, words, kind="", anchor="start"):
        place = f'x="{x:.0f}" y="{y + 14}" text-anchor="{anchor}"'
        return f'<text {place} class="{kind}">{html.escape(words)}</text>'

    rows = list(comparisons())
    parity = LEFT + round(DECADE * -math.log10(min(0.5, *(speedup for *_, speedup in rows))))
    y, last = 8, None
    title = "Speed as a multiple of the peer's, which is the line. The scale is logarithmic"
    shapes = [text(LEFT, title, "peer")]
    for table, work, peer, speedup in rows:
        if table != last:
            y, last = y + ROW + 10, table
            shapes.append(text(LEFT - 8, table, "title", "end"))
        y += ROW
        start, end = sorted([parity, parity + round(DECADE * math.log10(speedup))])
        fill, digits = FASTER if speedup >= 1 else SLOWER, 2 if speedup >= 0.1 else 3
        shapes += [
            text(LEFT - 8, work, anchor="end"),
            f'<rect x="{start}" y="{y + 2}" width="{end - start}" height="15" fill="{fill}"/>',
            f'<path d="M{parity} {y}v{ROW}" stroke="#1f2328"/>',
            text(end + 6, f"{speedup:.{digits}f} × {peer}", "peer"),
        ]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 2 * ROW}">'
    paper = f'<style>{STYLE}</style><rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, paper, *shapes, "</svg>\n"])


if __name__ == "__main__":
    sys.stdout.write(draw())
