"""The `sagepatch` command."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from types import ModuleType

from .comfyui import INSTALLER, PACK
from .errors import CommandError
from .shell import own_command, typed

COMMANDS = {
    "demo": "paint a picture with a small trained model in a real ComfyUI, as stock and through both nodes",
    "doctor": "say what works on this machine, what does not, and the command that cures it",
    "install": "install the Triton and SageAttention that match this torch and GPU, without changing torch",
    "bench": "time every installed backend on attention calls and on whole sampling steps",
}


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # On Windows a pipe has a code page, which lacks most characters.
            stream.reconfigure(errors="backslashreplace")
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except CommandError as error:
        sys.stdout.flush()
        print(f"sagepatch: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("sagepatch: Interrupted.", file=sys.stderr)
        return 130


def _run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="sagepatch")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:  # Only the chosen command is imported.
            command = _import_command(name)
            command.add_arguments(subparser)
    options = parser.parse_args(arguments)
    return int(command.run(options))


def _import_command(name: str) -> ModuleType:
    if name == "install" and not INSTALLER.exists():
        raise CommandError(
            "This copy is the Comfy Registry's, which allows no installer. "
            f"This prints the commands to run in its place: {own_command('doctor')}"
        )
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        bootstrap = typed([sys.executable, PACK / "cli" / "bootstrap.py", name])
        other_cure = f", or let this set up a private one: {bootstrap}" if INSTALLER.exists() else "."
        raise CommandError(f"This Python has no {error.name}. Use ComfyUI's own Python{other_cure}") from error
