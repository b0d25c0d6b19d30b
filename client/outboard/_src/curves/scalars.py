"""Finds the named scalars in a job's history. Plots, tables and exports all show these."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from outboard._src.job_history import Entry
from outboard_protocol.errors import escaped


class Point(NamedTuple):
    step: int
    time: float | None
    values: dict[str, float]  # by the name of the curve, such as "train/loss" or "eval/accuracy"


def points(history: Iterable[Entry]) -> list[Point]:
    """Return a point for each entry that has a scalar."""
    found = (Point(entry.step, entry.time, _scalars(entry)) for entry in history)
    return [point for point in found if point.values]


def last_values(points: Iterable[Point]) -> dict[str, float]:
    """Return where each curve ends, in the order in which the curves begin."""
    return {name: value for point in points for name, value in point.values.items()}


def _scalars(entry: Entry) -> dict[str, float]:
    leaves: dict[str, Any] = {}
    for name, leaf in [*_leaves("train", entry.result), *_leaves("eval", entry.evaluation)]:
        while name in leaves:  # Different keys may read alike, as 1 and "1" do.
            name += "'"
        leaves[name] = leaf.item() if _has_one_element(leaf) else leaf
    # Adding a sign makes an int of a bool, and leaves all other numbers exactly as they are.
    return {name: +leaf for name, leaf in leaves.items() if isinstance(leaf, int | float)}


def _has_one_element(leaf: Any) -> bool:
    """The job of a PyTorch step gives tensors where others give arrays."""
    return hasattr(leaf, "shape") and math.prod(leaf.shape) == 1


def _leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    tree = vars(tree) if dataclasses.is_dataclass(tree) else tree
    if isinstance(tree, dict | tuple | list):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(f"{name}/{escaped(str(key))}", child)
    else:
        yield name, tree
