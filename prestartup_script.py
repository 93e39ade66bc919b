"""Runs before ComfyUI imports torch. With --use-sage-attention, takes that flag over; otherwise does nothing."""

import runpy
from pathlib import Path

from comfy.cli_args import args

if args.use_sage_attention:
    runpy.run_path(str(Path(__file__).with_name("__init__.py")))["_import"]("nodes.host.flag.early_start").claim_flag()
