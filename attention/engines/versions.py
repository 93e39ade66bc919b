"""What an adapter says about a release of its engine that it does not know."""

import functools
import importlib
import importlib.metadata
import inspect
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...runtime.errors import describe

log = logging.getLogger("sagepatch")


class EngineError(RuntimeError):
    """The engine is missing, or is not built as its adapter expects."""


class Engine(NamedTuple):
    package: str
    tested: tuple[str, ...]  # The first is the one to advise.

    def part(self, module: str, path: str, parameters: Iterable[str] = ()) -> Any:
        """The private object at `path` in the module, which must take those parameters first, in that order."""
        try:
            found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except Exception as error:  # A broken install can raise anything.
            if isinstance(error, ModuleNotFoundError) and error.name == self.package:
                raise EngineError(f"{self.package} is not installed. Run `pip install {self.package}`.") from error
            raise self.unfit(f"{module}.{path} cannot be loaded ({describe(error)})") from error
        if expected := list(parameters):
            actual = list(inspect.signature(found).parameters) if callable(found) else []
            if actual[: len(expected)] != expected:
                raise self.unfit(f"{module}.{path} takes other arguments")
        _warn_if_untested(self, self.version())
        return found

    def version(self) -> str:
        try:
            return importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:
            return "of unknown version"

    def unfit(self, cause: str) -> EngineError:
        return EngineError(
            f"SagePatch cannot work with {self.package} {self.version()}: {cause}. "
            f"Update SagePatch, or run `pip install --no-deps {self.package}=={self.tested[0]}`."
        )


@functools.cache
def _warn_if_untested(engine: Engine, version: str) -> None:
    if all(version.split(".")[:2] != tested.split(".")[:2] for tested in engine.tested):
        log.warning(
            f"SagePatch was tested with {engine.package} {' and '.join(engine.tested)}, "
            f"and this is {engine.package} {version}. "
            "The parts that it uses look unchanged. Compare one result with a run on a single GPU."
        )
