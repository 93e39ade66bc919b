"""Lets a workflow made with KJNodes' Sage or compile node run on ours, when that pack is absent.

The host copies a replaced node's values unchanged, so that pack's choices are unlisted aliases of ours.
"""

from typing import Any

from comfy_api.latest import io

DISABLED = "disabled"
# For each input: an alias, and the inputs that it stands for.
ALIASES: dict[str, dict[str, dict[str, str]]] = {
    "backend": {
        DISABLED: {"backend": DISABLED},
        "sageattn_qk_int8_pv_fp16_cuda": {"backend": "sage_fp16_cuda"},
        "sageattn_qk_int8_pv_fp16_triton": {"backend": "sage_fp16_triton"},
        "sageattn_qk_int8_pv_fp8_cuda": {"backend": "sage_fp8_cuda"},
        "sageattn_qk_int8_pv_fp8_cuda++": {"backend": "sage_fp8_cuda++"},
        "sageattn3": {"backend": "sage3", "precision": "fast"},
        "sageattn3_per_block_mean": {"backend": "sage3", "precision": "fast"},
    },
    "scope": {"true": {"scope": "blocks"}, "false": {"scope": "model"}},
    "shapes": {"true": {"shapes": "dynamic"}, "false": {"shapes": "static"}},
    "mode": {"reduce-overhead": {"mode": "default"}, "max-autotune": {"mode": "max-autotune-no-cudagraphs"}},
}


def replacements() -> list[io.NodeReplace]:
    # Only inputs that the old node requires are mapped: the host fails on one that a prompt leaves out.
    return [
        io.NodeReplace(
            new_node_id="SagePatchAttention",
            old_node_id="PathchSageAttentionKJ",
            old_widget_ids=["sage_attention", "allow_compile"],
            input_mapping=[
                {"new_id": "model", "old_id": "model"},
                {"new_id": "precision", "set_value": "balanced"},  # Before the backend, whose alias may change it.
                {"new_id": "backend", "old_id": "sage_attention"},
            ],
            output_mapping=[{"new_idx": 0, "old_idx": 0}],
        ),
        io.NodeReplace(
            new_node_id="SagePatchCompile",
            old_node_id="TorchCompileModelAdvanced",
            old_widget_ids=["backend", "fullgraph", "mode", "dynamic", "compile_transformer_blocks_only"],
            input_mapping=[
                {"new_id": "model", "old_id": "model"},
                {"new_id": "fp16_accumulation", "set_value": "auto"},
                {"new_id": "scope", "old_id": "compile_transformer_blocks_only"},
                {"new_id": "shapes", "old_id": "dynamic"},
                {"new_id": "mode", "old_id": "mode"},
                {"new_id": "fullgraph", "old_id": "fullgraph"},
            ],
            output_mapping=[{"new_idx": 0, "old_idx": 0}],
        ),
    ]


def for_the_editor(name: str) -> dict[str, Any]:
    """Goes into the input's schema, so that the editor can turn an alias into the listed choice."""
    return {"sagepatch_aliases": ALIASES[name]}


def translated(**inputs: Any) -> dict[str, Any]:
    meant = dict(inputs)
    for name, value in inputs.items():
        meant |= _meaning(name, value)
    return meant


def compile_choices(scope: str | bool | None, shapes: str | None, mode: str | None) -> dict[str, Any]:
    """A replaced node, known by its boolean scope, runs without CUDA graphs. Others who ask for them are refused."""
    choices = translated(scope=scope, shapes=shapes, mode=mode)
    return choices if isinstance(scope, bool) else {**choices, "mode": mode}


def refusal(name: str, value: object, listed: tuple[str, ...]) -> str | None:
    """Takes the place of the host's check against the list. A linked input has no value yet."""
    if value is None or value in listed or _meaning(name, value):
        return None
    return f"Unknown {name} {value!r}. Use one of: {', '.join(listed)}."


def _meaning(name: str, value: object) -> dict[str, str]:
    return ALIASES.get(name, {}).get(str(value).lower() if isinstance(value, bool) else str(value), {})
