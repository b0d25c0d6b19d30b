"""What `outboard doctor` reports."""

from typing import Literal, NamedTuple

Verdict = Literal["ok", "warning", "problem"]  # Only a problem fails the command.


class Finding(NamedTuple):
    verdict: Verdict
    subject: str
    fact: str
    advice: str = ""  # what to do about a warning or a problem


def rate(nbytes: float, seconds: float) -> str:
    per_second = nbytes / seconds
    return f"{per_second / 1e9:,.1f} GB/s" if per_second >= 1e9 else f"{per_second / 1e6:,.1f} MB/s"
