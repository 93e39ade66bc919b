"""Findings from what only the running ComfyUI knows. Its SagePatch tab hands these facts to the doctor."""

from collections.abc import Iterator, Mapping
from typing import Any

from .findings import Finding
from .launch import Running

FLAG = "--use-sage-attention"


def server_findings(facts: Mapping[str, Any], running: Running | None) -> Iterator[Finding]:
    yield _flag(facts["flag_in_effect"], running is not None and FLAG in running.arguments)
    for name, size, room in facts["models"]:
        detail = f"{size / 2**30:.1f} GiB of weights, and the card has room for {max(room, 0) / 2**30:.1f}"
        if size <= room:
            yield Finding("ok", f"Model {name}", detail)
        else:
            detail += ". The rest is fetched from main memory in every step, and no kernel makes that faster."
            cure = "For more speed, use a smaller form of this checkpoint, such as an int8 or fp8 one."
            yield Finding("info", f"Model {name} is paged", detail, cure)


def _flag(in_effect: bool, given: bool) -> Finding:
    if in_effect:
        return Finding("ok", FLAG, "is in effect: every model gets SagePatch's attention")
    if not given:
        return Finding("ok", FLAG, "is not in use: only models with a Sage Attention Patch get SagePatch's attention")
    cure = "Put SagePatch's folder into custom_nodes, unset SAGEPATCH_LAUNCH_FLAG, and start ComfyUI again."
    return Finding("info", FLAG, "is left to ComfyUI, which uses SageAttention unchecked", cure)
