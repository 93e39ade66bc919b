"""Lets a workflow made with KJNodes' Sage or compile nodes run on ours.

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
    # Compile Model replays steps from CUDA graphs in every mode.
    "mode": {"reduce-overhead": {"mode": "default"}, "max-autotune": {"mode": "max-autotune-no-cudagraphs"}},
}
_FIRST_WIDGETS = ("backend", "fullgraph", "mode")
# Each compile node's widgets in their order, as far as the last that has a counterpart.
COMPILE_NODES = {
    "TorchCompileModelAdvanced": (*_FIRST_WIDGETS, "dynamic", "compile_transformer_blocks_only"),
    "TorchCompileModelWanVideoV2": (*_FIRST_WIDGETS, "dynamic", "compile_transformer_blocks_only"),
    "TorchCompileModelFluxAdvancedV2": (*_FIRST_WIDGETS, "double_blocks", "single_blocks", "dynamic"),
    # KJNodes has retired these and taken their widgets away, so a prompt may hold the model alone.
    "TorchCompileModelWanVideo": (),
    "TorchCompileModelFluxAdvanced": (),
    "TorchCompileModelQwenImage": (),
    "TorchCompileModelHyVideo": (),
    "TorchCompileLTXModel": (),
    "TorchCompileCosmosModel": (),
}
COMPILE_INPUTS = {
    "compile_transformer_blocks_only": "scope",
    "dynamic": "shapes",
    "mode": "mode",
    "fullgraph": "fullgraph",
}
SAGE_NODE = "PathchSageAttentionKJ"


def offer_replacements(server: Any) -> None:
    # Only inputs that the old node requires are mapped: the host fails on one that a prompt leaves out.
    attention = [
        {"new_id": "precision", "set_value": "balanced"},  # Before the backend, whose alias may change it.
        {"new_id": "backend", "old_id": "sage_attention"},
    ]
    offers = [("SagePatchAttention", SAGE_NODE, ["sage_attention", "allow_compile"], attention)]
    for old_node, widgets in COMPILE_NODES.items():
        carried = [{"new_id": ours, "old_id": theirs} for theirs, ours in COMPILE_INPUTS.items() if theirs in widgets]
        inputs = [{"new_id": "fp16_accumulation", "set_value": "auto"}, *carried]
        offers.append(("SagePatchCompile", old_node, list(widgets), inputs))
    for new_node, old_node, old_widgets, inputs in offers:
        inputs = [{"new_id": "model", "old_id": "model"}, *inputs]
        replacement = io.NodeReplace(new_node, old_node, old_widgets, inputs, [{"new_idx": 0, "old_idx": 0}])
        server.node_replace_manager.register(replacement)
    server.add_on_prompt_handler(_with_meta)


def _with_meta(request: Any) -> Any:
    """Scripts leave a node's `_meta` out, and the host cannot replace a node without it."""
    prompt = request.get("prompt")
    for node in prompt.values() if isinstance(prompt, dict) else ():
        if isinstance(node, dict) and node.get("class_type") in (SAGE_NODE, *COMPILE_NODES):
            node.setdefault("_meta", {})
    return request


def for_the_editor(name: str) -> dict[str, Any]:
    """Goes into the input's schema, so that the editor can turn an alias into the listed choice."""
    return {"sagepatch_aliases": ALIASES[name]}


def translated(**inputs: Any) -> dict[str, Any]:
    meant = dict(inputs)
    for name, value in inputs.items():
        meant |= _meaning(name, value)
    return meant


def refusal(name: str, value: object, listed: tuple[str, ...]) -> str | None:
    """Takes the place of the host's check against the list. A linked input has no value yet."""
    if value is None or value in listed or _meaning(name, value):
        return None
    return f"Unknown {name} {value!r}. Use one of: {', '.join(listed)}."


def _meaning(name: str, value: object) -> dict[str, str]:
    return ALIASES.get(name, {}).get(str(value).lower() if isinstance(value, bool) else str(value), {})
