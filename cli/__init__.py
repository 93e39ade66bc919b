"""The `sagepatch` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from .errors import CommandError

COMMANDS = {
    "demo": "sample a small random-weight model in a real ComfyUI, through both nodes",
    "bench": "time every installed backend on attention calls and on whole sampling steps",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="sagepatch")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:  # Only the chosen command is imported.
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
    options = parser.parse_args(arguments)
    try:
        return int(command.run(options))
    except CommandError as error:
        print(f"sagepatch: {error}", file=sys.stderr)
        return 1
