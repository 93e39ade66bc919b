"""Two calls of a block can be compared only if its weights were the same in both."""

from collections.abc import Callable

# One object for each weight that paging changes, replaced whenever that weight is paged in or out.
Stamps = Callable[[], list[object]]
MOST_COMPARISONS = 5  # The check's own allocations may push weights out, or make room for them.


def no_stamps() -> list[object]:
    return []


def were_paged(before: list[object], after: list[object]) -> bool:
    return any(old is not new for old, new in zip(before, after, strict=True))
