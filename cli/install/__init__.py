"""`sagepatch install`: shows a plan, asks, and carries it out."""

import argparse
import sys
from dataclasses import replace

from ..errors import CommandError
from ..machine import Machine, survey
from ..packages.plan import Plan, make_plan
from ..probing import probe
from ..shell import own_command
from .steps import OptionalPackageError, carry_out, changing, run_kernels, site_folder
from .transaction import has_leftovers, is_half_done


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--dry-run", action="store_true", help="show the plan and change nothing")
    option("--yes", action="store_true", help="carry the plan out without asking")
    option("--no-sage", action="store_true", help="leave SageAttention out")
    option("--no-fa3", action="store_true", help="leave FlashAttention-3 out (offered for Hopper GPUs on Linux)")


def run(options: argparse.Namespace) -> int:
    print(f"Looking at {sys.executable} ...", flush=True)
    if is_half_done(site_folder()):
        print(f"An earlier run did not finish. What it changed {'would be' if options.dry_run else 'is'} undone first.")
    if has_leftovers(site_folder()) and not options.dry_run:
        with changing():  # Opening a transaction undoes and clears what is left.
            pass
    machine = _look()
    plan = make_plan(machine, sage=not options.no_sage, fa3=not options.no_fa3)
    if plan.refusal:
        raise CommandError(f"Nothing is installed. {plan.refusal}")
    print(_as_text(machine, plan), flush=True)
    if options.dry_run:
        return 0
    if not (plan.packages or plan.headers):
        run_kernels(plan)
        print("Everything was in place already.")
        return 0
    if not (options.yes or _agrees("Close ComfyUI first. Install?")):
        raise CommandError("Nothing is installed. Answer y, or add --yes, to carry the plan out.")
    _carry_out(plan, may_ask=not options.yes)
    print("Done, and torch is unchanged. Start ComfyUI again.")
    return 0


def _look() -> Machine:
    torch = probe(["torch"])["torch"]
    if torch.state not in ("works", "absent"):
        raise CommandError(f"torch does not work here: {torch.reason}. For the cure, run: {own_command('doctor')}")
    return survey(torch)


def _carry_out(plan: Plan, may_ask: bool) -> None:
    """A double click cannot add a flag, so going without an optional package is offered."""
    try:
        carry_out(plan)
    except (CommandError, KeyboardInterrupt) as error:
        if not is_half_done(site_folder()):
            print("Everything is as it was before.", flush=True)
        if not (may_ask and isinstance(error, OptionalPackageError)):
            raise
        rest = replace(plan, packages=tuple(package for package in plan.packages if package != error.package))
        if not (rest.packages or rest.headers):
            raise
        if not _agrees(f"{error.__cause__}\nInstall the rest, without {error.package.name}?"):
            raise CommandError("Nothing is installed.") from error
        _carry_out(rest, may_ask)


def _agrees(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def _as_text(machine: Machine, plan: Plan) -> str:
    python = "Python {}.{}".format(*machine.python)
    lines = [f"{python} ({machine.kind}), torch {machine.torch}, CUDA {machine.cuda}, {machine.gpu}", "", "Plan:"]
    for package in plan.packages:
        lines.append(f"  Install {package}, without dependencies")
        lines += [f"    in place of {name} {machine.packages[name]}" for name in package.replaces]
        lines.append(f"    from {package.download.url if package.download else 'the package index'}")
        if package.skipped_by:
            lines.append(f"    optional: {package.skipped_by} leaves it out")
    if plan.headers:
        lines += ["  Add Python's headers and import library", f"    from {plan.headers.url}"]
        if not plan.headers.sha256:
            lines.append("    no hash is known for this archive")
    return "\n".join([*lines, "  Compile and run a kernel", *plan.notes, ""])
