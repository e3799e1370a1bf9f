"""Draws a benchmark's figures as bars, for the docs."""

from collections.abc import Mapping
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_WIDTH, _LABELS, _LONGEST, _ROW = 720, 250, 330, 22


def draw(name: str, title: str, groups: Mapping[str, Mapping[str, tuple[float, str]]]) -> None:
    """Writes docs/NAME.svg. Each group has a heading and bars, and each bar a label, a length and a caption.

    A group is scaled by itself. Bars whose label starts with `reloom` or `fuse` are coloured.
    """
    parts, y = [_text(12, 24, title, 'font-weight="bold"')], 34
    for heading, bars in groups.items():
        y += _ROW
        parts.append(_text(12, y, heading, 'font-style="italic"'))
        longest = max(length for length, _ in bars.values())
        for label, (length, caption) in bars.items():
            y += _ROW
            width = max(1, round(_LONGEST * length / longest))
            colour = "#1f77b4" if label.startswith(("reloom", "fuse")) else "#b5b5b5"
            parts.append(_text(_LABELS - 8, y, label, 'text-anchor="end"'))
            parts.append(f'<rect x="{_LABELS}" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>')
            parts.append(_text(_LABELS + width + 6, y, caption))
        y += 6
    size = f'width="{_WIDTH}" height="{y + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (DOCS / f"{name}.svg").write_text(
        "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
    )


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'
