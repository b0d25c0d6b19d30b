"""Lays out sentences and tables, for a terminal and for a notebook."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    names: int  # how many columns, from the left, hold words and not numbers


Section = str | Table


def as_text(sections: Sequence[Section]) -> str:
    from rich.cells import cell_len  # It is slow to import, and seldom needed.

    lines: list[str] = []
    for section in sections:
        if isinstance(section, str):
            lines.append(section)
            continue
        rows = [section.headings, *section.rows]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines += [""] if lines and lines[-1] else []
        for row in rows:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            cells = (
                cell + gap if column < section.names else gap + cell
                for column, (cell, gap) in enumerate(zip(row, gaps, strict=True))
            )
            lines.append("  ".join(cells))
        lines.append("")
    return "\n".join(lines)


def as_html(sections: Sequence[Section]) -> str:
    # Jupyter would typeset what lies between two dollar signs.
    page = ElementTree.Element("div", {"class": "tex2jax_ignore mathjax_ignore"})
    for section in sections:
        if isinstance(section, str):
            ElementTree.SubElement(page, "p").text = section
            continue
        table = ElementTree.SubElement(page, "table")
        for tag, row in [("th", section.headings), *(("td", row) for row in section.rows)]:
            line = ElementTree.SubElement(table, "tr")
            for column, cell in enumerate(row):
                side = "left" if column < section.names else "right"
                ElementTree.SubElement(line, tag, style=f"text-align: {side}").text = cell
    return ElementTree.tostring(page, encoding="unicode", method="html")
