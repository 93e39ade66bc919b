"""What happened in one run: as data, and as one short log entry."""

import threading
from collections import Counter
from typing import Any

STOCK_ORDER = ("native/flash", "native/cudnn", "native/efficient", "native/default")  # ComfyUI takes the first.


class Report:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.calls: Counter[tuple[str, str]] = Counter()  # (kernel, shape)
        self._milliseconds: dict[tuple[str, str], dict[str, float]] = {}  # The plan's times for the same keys.
        self.passed_over: Counter[tuple[str, str]] = Counter()  # (backend, reason), before it ran.
        self.redone: dict[tuple[str, str, str], list[str]] = {}  # (backend, fault, replacement): the layers.
        self.notes: list[str] = []
        self.checked_calls = 0
        self.checked_rows = 0
        self.worst_error = 0.0  # Among the results that were kept.
        self.repeated_model_calls = 0
        self.compiling_seconds = 0.0
        self.measuring_seconds = 0.0

    def add_call(self, kernel: str, shape: str, passed_over: dict[str, str], milliseconds: dict[str, float]) -> None:
        with self._lock:
            self.calls[kernel, shape] += 1
            self._milliseconds[kernel, shape] = milliseconds
            if passed_over:
                self.passed_over.update(passed_over.items())

    def add_check(self, rows: int, kept_error: float) -> None:
        with self._lock:
            self.checked_calls += 1
            self.checked_rows += rows
            self.worst_error = max(self.worst_error, kept_error)

    def add_redo(self, backend: str, fault: str, replacement: str, layer: str) -> None:
        with self._lock:
            layers = self.redone.setdefault((backend, fault, replacement), [])
            if layer not in layers:
                layers.append(layer)

    def add_preparation(self, compiling: float, measuring: float = 0.0) -> None:
        with self._lock:
            self.compiling_seconds += compiling
            self.measuring_seconds += measuring

    def add_note(self, note: str) -> None:
        with self._lock:
            if note not in self.notes:
                self.notes.append(note)

    def calls_by_backend(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for (kernel, _), count in self.calls.items():
            totals[kernel.partition("/")[0]] += count
        return dict(totals.most_common())

    def speed_up(self) -> float | None:
        """Of attention alone, over the kernel that ComfyUI would use, by the plan's times. None if any is missing."""
        ours = stock = 0.0
        for (kernel, shape), count in self.calls.items():
            times = self._milliseconds[kernel, shape]
            stock_ms = next((times[name] for name in STOCK_ORDER if name in times), None)
            if stock_ms and kernel in times:
                ours, stock = ours + count * times[kernel], stock + count * stock_ms
            elif not kernel.startswith("native"):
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
