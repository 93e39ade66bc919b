"""The ways to sample that the benchmark compares: each is a list of nodes between the loader and the sampler."""

from collections.abc import Sequence

import torch

from ...attention.backends import BACKENDS, SPARSE
from ..errors import CommandError
from ..harness.workflows import Node, attention_node, compile_node, trial_attention_node

HOSTS_COMPILE: Node = "TorchCompileModel", {"backend": "inductor"}
NEWER_HOSTS = ("host-kitchen", "host-sol", "host-spark")  # Not every ComfyUI has them, nor every model enough tokens.
SPARSE_ROWS = ("fast+compile", "sparse-forced-to-20%+compile")  # Random weights cannot judge them.
Rows = dict[str, list[Node]]


def available_rows(device: torch.device) -> Rows:
    rows: Rows = {
        "stock": [],
        "compile": [compile_node()],
        "auto+compile": [attention_node(), compile_node()],
        "unchecked+compile": [trial_attention_node("unchecked"), compile_node()],
        "auto": [attention_node()],
    }
    for name, backend in BACKENDS.items():
        if backend.automatic and not backend.problems(device):
            patch = attention_node(backend=name, precision="fast" if name == "sage3" else "balanced")
            rows |= {name: [patch], f"{name}+compile": [patch, compile_node()]}
    if not SPARSE.problems(device):
        rows["fast+compile"] = [attention_node(precision="fast"), compile_node()]
        rows["sparse-forced-to-20%+compile"] = [trial_attention_node("forced_sparse"), compile_node()]
    if "kitchen" in rows:
        rows["host-kitchen"] = [("ModelAttentionBackend", {"attention": "comfy kitchen attention"})]
        rows["host-sol"] = [trial_attention_node("sol")]
        rows["host-spark"] = [trial_attention_node("spark")]
    if "sage" in rows:
        rows["host-sage"] = [trial_attention_node("host_sage")]
        rows["host-sage+TorchCompileModel"] = [*rows["host-sage"], HOSTS_COMPILE]
    return rows | {
        "attention-zeroed": [trial_attention_node("zeroed")],
        "TorchCompileModel": [HOSTS_COMPILE],
        "stock-again": [],  # Shows how far time and latent scatter by themselves.
    }


def chosen_rows(names: Sequence[str] | None, device: torch.device, default: Sequence[str] | None = None) -> Rows:
    """Stock is always there, and first. Of the `default` rows, those that this machine lacks are left out."""
    rows = available_rows(device)
    if unknown := [name for name in names or () if name not in rows]:
        raise CommandError(f"This machine has no row {unknown[0]!r}. Use any of: {', '.join(rows)}.")
    usual = [name for name in rows if name not in (*NEWER_HOSTS, *SPARSE_ROWS)]
    return {name: rows[name] for name in ("stock", *(names or default or usual)) if name in rows}
