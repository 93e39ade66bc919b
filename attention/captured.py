"""The attention of a model call that is replayed from a CUDA graph.

The graph holds each site's flag for NaN and its mending, and the comparisons of one site in 19. For the other sites'
comparisons, every 19th step goes through Python.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from ..runtime.errors import FailedCheck
from ..runtime.parts import Captured
from .report import Served
from .run import Run
from .site import Site


class CapturedSites(Captured):
    def __init__(self, run: Run) -> None:
        self._run = run
        self.served: Counter[Served] = Counter()
        self.compared_rows: dict[Site, int] = {}  # For every site that is checked.

    def is_due_in_python(self) -> bool:
        return any(site.is_due(self._run) for site in self.compared_rows)

    def replayed(self) -> None:
        self._run.report.served.update(self.served)
        self._run.writing += self.compared_rows
        for site, rows in self.compared_rows.items():
            site.compared_rows = rows


@contextlib.contextmanager
def capturing(run: Run) -> Iterator[CapturedSites]:
    """At the start of a model call, when the ledger has been read."""
    for site in run.sites.values():
        if not site.can_be_captured:
            raise FailedCheck(f"has attention by {site.candidate.backend.name} that a CUDA graph cannot hold")
    captured, served = CapturedSites(run), run.report.served
    run.is_capturing, run.report.served = True, captured.served
    try:
        yield captured
    finally:
        for site in run.writing:
            captured.compared_rows[site], site.compared_rows = site.compared_rows, 0
        run.is_capturing, run.report.served, run.writing = False, served, []
        run.begin_model_call()
