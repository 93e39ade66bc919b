"""What the sparse calls of a run skipped, and what their audits found."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Findings:
    calls: int = 0
    operations: float = 0.0  # That dense attention would have taken for them.
    computed: float = 0.0
    worst_error: float = 0.0  # After mending. Over the precision's bound, the site redoes the call exactly.
    redone_heads: int = 0
    worst_redone_error: float = 0.0

    def add_call(self, operations: int, share: float, worst_error: float, redone: list[float]) -> None:
        """`redone` holds the error that each redone head had before."""
        self.add(Findings(1, operations, operations * share, worst_error, len(redone), max(redone, default=0.0)))

    def add(self, other: "Findings") -> None:
        self.calls += other.calls
        self.operations += other.operations
        self.computed += other.computed
        self.worst_error = max(self.worst_error, other.worst_error)
        self.redone_heads += other.redone_heads
        self.worst_redone_error = max(self.worst_redone_error, other.worst_redone_error)

    @property
    def skipped(self) -> float:
        """Summaries and redone heads count as work."""
        return max(0.0, 1 - self.computed / self.operations)

    def as_data(self) -> dict[str, Any] | None:
        keys = ("calls", "operations", "skipped", "worst_error", "redone_heads", "worst_redone_error")
        return {key: getattr(self, key) for key in keys} if self.calls else None

    def as_text(self) -> str:
        text = (
            f"Sparse attention skipped {self.skipped:.0%} of the work in {self.calls} calls;"
            f" its worst error was {self.worst_error:.1%}."
        )
        if self.redone_heads:
            text += f" Heads redone in full: {self.redone_heads}, up to {self.worst_redone_error:.0%} off."
        return text
