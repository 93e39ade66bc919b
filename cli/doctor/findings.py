"""What the doctor reports, and how it reads as text."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "info", "problem"]
    title: str
    detail: str
    cure: str = ""  # Each command stands on a line of its own.


def as_text(findings: Sequence[Finding]) -> str:
    lines = ["SagePatch doctor", ""]
    for level, title, detail, cure in findings:
        first, *more = detail.splitlines()
        lines.append(f"{'PROBLEM' if level == 'problem' else level:8}{title}: {first}")
        lines += [f"{'':10}{line}" for line in (*more, *cure.splitlines())]
    count = sum(finding.level == "problem" for finding in findings)
    return "\n".join([*lines, "", f"{count or 'No'} problem{'s' * (count != 1)} found."])
