"""Draws a graph as SVG: one row for each depth, and an edge for each value that is passed."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from xml.etree import ElementTree

from outboard_protocol import wire
from outboard_protocol.disk import as_path
from outboard_protocol.graph import Graph, Node

_WIDTH, _HEIGHT, _GAP_X, _GAP_Y = 150, 38, 16, 34
_FILLS = {"input": "#dbeafe", "blob": "#fef3c7", "operator": "#f3f4f6", "output": "#dcfce7"}
_PLUMBING = {
    "Constant", "Number", "Read", "Assign", "Identity", "Promote", "Cast", "CastLike", "Draw",
    "StopGradient", "Assume", "AssumeSpec", "Length", "Arithmetic",
}  # fmt: skip


@dataclass(eq=False)
class _Box:
    kind: str
    title: str
    detail: str = ""
    parents: list["_Box"] = field(default_factory=list)
    row: int = 0
    x: int = 0

    @property
    def y(self) -> int:
        return _GAP_X + self.row * (_HEIGHT + _GAP_Y)


class Drawing:
    """A picture of a function. A notebook shows it, and `save` writes it to a file."""

    def __init__(self, graph: Graph) -> None:
        boxes = _boxes(graph)
        _arrange(boxes)
        self.svg = ElementTree.tostring(_picture(boxes), encoding="unicode")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to an SVG file."""
        as_path(path).write_text(self.svg, "utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


def _boxes(graph: Graph) -> list[_Box]:
    """Return the boxes in the graph's order, leaving out constants, copies and casts as clutter."""
    boxes = [_Box("input", name, "argument") for name, _ in graph.inputs]
    by_name = {box.title: box for box in boxes}
    for node in graph.nodes:
        parents = list({by_name[name]: None for name in node.names_read() if name in by_name})
        if (box := _box_of(node)) is not None:
            box.parents = parents
            boxes.append(box)
        if shown := box or next(iter(parents), None):
            by_name.update(dict.fromkeys(node.outputs, shown))
    for position, name in enumerate(graph.outputs):
        parents = [by_name[name]] if name in by_name else []
        boxes.append(_Box("output", f"result {position}", "", parents))
    return boxes


def _box_of(node: Node) -> _Box | None:
    for names, verb in ((node.inputs, "read"), (node.outputs, "assigned")):
        if names and names[0].startswith(wire.BLOB_PREFIX):
            return _Box("blob", names[0].removeprefix(wire.BLOB_PREFIX), f"blob, {verb}")
    if node.operator == "ReadForeign":
        return _Box("blob", node.attributes["blob"], f"blob of {node.attributes['workspace']}")
    if node.operator in _PLUMBING:
        return None
    return _Box("operator", node.operator, node.source)


def _arrange(boxes: list[_Box]) -> None:
    """Place each box in the row above its first use, and as nearly over it as there is room for."""
    users = defaultdict(list)
    for box in boxes:
        box.row = max((parent.row + 1 for parent in box.parents), default=0)
        for parent in box.parents:
            users[parent].append(box)
    rows: defaultdict[int, list[_Box]] = defaultdict(list)
    for box in reversed(boxes):
        box.row = min((user.row - 1 for user in users[box]), default=box.row)
        rows[box.row].insert(0, box)
    for _, row in sorted(rows.items(), reverse=True):
        for box in row:
            box.x = min(((user.row, user.x) for user in users[box]), default=(0, 0))[1]
        free = _GAP_X
        for box in sorted(row, key=lambda box: (not users[box], box.x, not box.parents)):
            box.x = max(box.x, free)
            free = box.x + _WIDTH + _GAP_X


def _picture(boxes: list[_Box]) -> ElementTree.Element:
    width = max((box.x for box in boxes), default=0) + _WIDTH + 4 * _GAP_X
    height = max((box.y for box in boxes), default=0) + _HEIGHT + _GAP_X
    svg = _element(None, "svg", xmlns="http://www.w3.org/2000/svg", width=width, height=height)
    _element(svg, "rect", width="100%", height="100%", fill="white")
    for box in boxes:
        for parent in box.parents:
            _element(svg, "path", d=_edge(parent, box), fill="none", stroke="#9ca3af")
    for box in boxes:
        shift = f"translate({box.x},{box.y})"
        group = _element(svg, "g", transform=shift, font_family="sans-serif")
        _element(group, "title").text = _printable(f"{box.title} {box.detail}")
        fill = _FILLS[box.kind]
        _element(group, "rect", width=_WIDTH, height=_HEIGHT, rx=6, fill=fill, stroke="#6b7280")
        for text, y, size, room in ((box.title, 16, 12, 21), (box.detail, 31, 9, 28)):
            label = _element(group, "text", x=_WIDTH / 2, y=y, font_size=size, text_anchor="middle")
            label.text = _printable(text if len(text) <= room else f"…{text[1 - room :]}")
    return svg


def _edge(parent: _Box, child: _Box) -> str:
    """Return an edge's SVG path. A long one bows out, or the boxes that it passes would hide it."""
    x0, y0 = parent.x + _WIDTH / 2, parent.y + _HEIGHT
    x1, y1 = child.x + _WIDTH / 2, child.y
    bow = 0 if child.row - parent.row == 1 else 0.9 * _WIDTH
    return f"M{x0},{y0} C{x0 + bow},{y0 + _GAP_Y / 2} {x1 + bow},{y1 - _GAP_Y / 2} {x1},{y1}"


def _element(
    parent: ElementTree.Element | None, tag: str, **settings: object
) -> ElementTree.Element:
    element = ElementTree.Element(tag, {k.replace("_", "-"): str(v) for k, v in settings.items()})
    if parent is not None:
        parent.append(element)
    return element


def _printable(text: str) -> str:
    """Escape text that has control characters, most of which XML cannot hold."""
    return text if text.isprintable() else repr(text)
