"""What happened in one run: as data, and as one short log entry."""

from collections import Counter
from typing import Any, NamedTuple

from .sparsity.findings import Findings


class Served(NamedTuple):
    """A kernel, and the shape of call that it served."""

    kernel: str
    shape: str
    passed_over: tuple[tuple[str, str], ...]  # Backends that did not take the call, with the reason.
    ms: float | None  # By the plan.
    stock_ms: float | None  # The same for the kernel that ComfyUI would use.


class Report:
    def __init__(self) -> None:
        self.served: Counter[Served] = Counter()
        self.redone: dict[tuple[str, str, str], list[str]] = {}  # (backend, fault, replacement): the layers.
        self.notes: list[str] = []
        self.checked_calls = 0
        self.checked_rows = 0
        self.worst_error = 0.0  # Among the results that were kept.
        self.sparsity = Findings()
        self.repeated_model_calls = 0
        self.compiling_seconds = 0.0
        self.measuring_seconds = 0.0

    @property
    def calls(self) -> Counter[tuple[str, str]]:
        """By kernel and shape."""
        return sum((Counter({served[:2]: count}) for served, count in self.served.items()), Counter())

    @property
    def passed_over(self) -> Counter[tuple[str, str]]:
        """Calls by backend and reason."""
        return sum((Counter(dict.fromkeys(served.passed_over, n)) for served, n in self.served.items()), Counter())

    def add_check(self, rows: int, kept_error: float) -> None:
        self.checked_calls += 1
        self.checked_rows += rows
        self.worst_error = max(self.worst_error, kept_error)

    def add_redo(self, backend: str, fault: str, replacement: str, layer: str) -> None:
        if layer not in (layers := self.redone.setdefault((backend, fault, replacement), [])):
            layers.append(layer)

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def add_preparation(self, other: "Report") -> None:
        self.compiling_seconds += other.compiling_seconds
        self.measuring_seconds += other.measuring_seconds
        for note in other.notes:
            self.add_note(note)

    def add(self, other: "Report") -> None:
        """That of another model or card in the same run."""
        self.add_preparation(other)
        self.served += other.served
        self.checked_calls += other.checked_calls
        self.checked_rows += other.checked_rows
        self.worst_error = max(self.worst_error, other.worst_error)
        self.sparsity.add(other.sparsity)
        for redo, layers in other.redone.items():
            for layer in layers:
                self.add_redo(*redo, layer)

    def calls_by_backend(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for (kernel, _), count in self.calls.items():
            totals[kernel.partition("/")[0]] += count
        return dict(totals.most_common())

    def speed_up(self) -> float | None:
        """Of attention alone, over the kernel that ComfyUI would use, by the plan's times. None if any is missing."""
        ours = stock = 0.0
        for served, count in self.served.items():
            if served.ms and served.stock_ms:
                ours, stock = ours + count * served.ms, stock + count * served.stock_ms
            elif not served.kernel.startswith("native"):
                return None
        return stock / ours if ours else None

    def as_data(self) -> dict[str, Any]:
        return {
            "calls": self.calls_by_backend(),
            "shapes": [{"kernel": kernel, "shape": shape, "calls": n} for (kernel, shape), n in self.calls.items()],
            "passed_over": [
                {"backend": b, "reason": reason, "calls": n} for (b, reason), n in self.passed_over.items()
            ],
            "redone": [
                {"backend": backend, "fault": fault, "replacement": replacement, "layers": list(layers)}
                for (backend, fault, replacement), layers in self.redone.items()
            ],
            "speed_up": self.speed_up(),
            "checked_calls": self.checked_calls,
            "checked_rows": self.checked_rows,
            "worst_error": self.worst_error,
            "sparse": self.sparsity.as_data(),
            "repeated_model_calls": self.repeated_model_calls,
            "compiling_seconds": self.compiling_seconds,
            "measuring_seconds": self.measuring_seconds,
            "notes": list(self.notes),
        }

    def as_text(self) -> str:
        totals = self.calls_by_backend()
        lines = [f"SagePatch attention: {sum(totals.values())} calls."]
        if self.checked_calls:
            lines[0] += (
                f" Checked {self.checked_rows} rows in {self.checked_calls} of them;"
                f" the worst error kept is {self.worst_error:.1%}."
            )
        if self.sparsity.calls:
            lines.append(self.sparsity.as_text())
        lines += [f"{kernel}: {count} calls of {shape}" for (kernel, shape), count in self.calls.most_common()]
        lines += [f"{name} passed over in {n} calls: {reason}." for (name, reason), n in self.passed_over.items()]
        for (backend, fault, replacement), layers in self.redone.items():
            more = f" and {len(layers) - 3} more" if len(layers) > 3 else ""
            lines.append(f"{backend} {fault} in {'; '.join(layers[:3])}{more}. Redone with {replacement}.")
        if self.measuring_seconds:
            lines.append(
                f"Measured the kernels in {self.measuring_seconds:.1f} s, once;"
                f" compiling and trying them took {self.compiling_seconds:.1f} s."
            )
        return "\n  ".join(lines + self.notes)
