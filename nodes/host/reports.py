"""What the nodes say when a sampling run ends."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from comfy.model_base import BaseModel

from ...attention.report import Report
from ...compile_patches.compiler import CompileReport
from ...runtime.replay import Replay
from ...runtime.supervisor import Supervisor
from .attention_part import AttentionPart
from .compile_part import TRAINING, CompilePart
from .editor import notices

TITLES = {"attention": "Sage Attention Patch", "compile": "Compile Model"}


@dataclasses.dataclass
class Supervised:
    """One model in a run."""

    model: BaseModel
    supervisor: Supervisor
    attention: AttentionPart | None = None
    compile: CompilePart | None = None
    size: int = 0
    # More with a sampler such as Heun, or where the halves of guidance run apart. None if another model has a share.
    calls_in_a_step: int | None = None

    @property
    def parts(self) -> list[AttentionPart | CompilePart]:
        return [part for part in (self.attention, self.compile) if part]


def publish(kinds: Sequence[str], models: Sequence[Supervised], training: bool, error: BaseException | None) -> None:
    if not models and not training:
        return
    for run in (each.attention.run for each in models if each.attention):
        if error:
            run.remember_crash(error)
        with contextlib.suppress(RuntimeError):  # A GPU that has crashed.
            run.finish()  # A cancelled run, too, reports what was redone.
    repeated = sum(each.supervisor.repeated_calls for each in models)
    warnings = [_dtype_failure(each.model) for each in models if _was_not_finite(each)][:1]
    verdict = _verdict(models[0]) if models else None
    for kind in kinds:
        parts = [part for each in models if (part := getattr(each, kind))]
        aside = next((part.stepped_aside for part in parts if part.stepped_aside), None)
        is_idle = not (aside or error)  # Then a lack of calls needs explaining.
        text, data, troubled = (_attention if kind == "attention" else _compile)(parts, is_idle, training)
        data |= {"verdict": verdict, "stepped_aside": aside, "repeated_model_calls": repeated}
        if kind == "compile":
            text, data = _with_replay(text, data, [each.supervisor.replay for each in models])
        data["notes"] = [*data.get("notes", ()), *warnings]
        lines = [text, *warnings, *([f"{TITLES[kind]} stepped aside: {aside}."] if aside else [])]
        notices.publish(kind, "\n  ".join(lines), data, troubled or bool(warnings) or any(part.fault for part in parts))
        warnings = []
    if verdict and not error:
        notices.log.info("SagePatch: %s", _in_one_line(verdict))


def _was_not_finite(each: Supervised) -> bool:
    """Attention also meets the NaN of a graph that has since been taken out."""
    in_attention = each.attention is not None and each.attention.run.exact_was_not_finite
    return each.supervisor.stock_was_not_finite or (in_attention and not each.supervisor.repeated_calls)


def _verdict(supervised: Supervised) -> dict[str, Any]:
    supervisor, attention = supervised.supervisor, supervised.attention
    if attention and attention.chosen_by and not (attention.stepped_aside or attention.run.report.calls):
        return {"not_compared": f"{next(iter(attention.chosen_by))} took every attention call"}  # It is only borrowed.
    if (verdict := supervisor.verdict) is None or (figures := supervisor.figures) is None:
        return {"not_compared": supervisor.not_compared or "it could not be set up"}
    ms, moved = figures
    times = {"ms": ms, "stock_ms": verdict.stock_ms, "calls_in_a_step": supervised.calls_in_a_step}
    limits = {
        "until a node failed": any(part.fault for part in supervised.parts),
        "in the steps from start_percent to end_percent": attention and attention.is_for_some_steps,
        "for one of the two models": supervised.calls_in_a_step is None,
        "as measured at a similar size": verdict.size != supervised.size,
        "as measured without the other node": supervisor.has_borrowed_verdict,
    }
    return {**times, "speed_up": verdict.stock_ms / ms, "moved": moved, "limits": [*filter(limits.get, limits)]}


def _in_one_line(verdict: dict[str, Any]) -> str:
    if "not_compared" in verdict:
        return f"not compared with stock ComfyUI: {verdict['not_compared']}."
    return (
        "a model call takes {ms:.0f} ms, and {stock_ms:.0f} ms with stock ComfyUI: {speed_up:.2f}x as fast. "
        "Its output moved by {moved:.2%}."
    ).format(**verdict)


def _attention(parts: Sequence[AttentionPart], is_idle: bool, training: bool) -> tuple[str, dict[str, Any], bool]:
    report = Report()
    for part in parts:
        report.add(part.run.report)
    takers = " and ".join(dict.fromkeys(name for part in parts for name in part.chosen_by))
    if takers and report.calls:
        report.add_note(f"The attention chosen by {takers} keeps its calls. SagePatch serves those that are left.")
    elif takers:
        report.add_note(f"The attention chosen by {takers} took every call. No action is needed.")
    if report.calls and (taken := " and ".join(dict.fromkeys(name for part in parts for name in part.taken_from))):
        report.add_note(f"SagePatch serves the calls of {taken} too. Bypass this node to have that kernel back.")
    if unexplained := is_idle and not report.calls and not (takers and all(part.by_flag for part in parts)):
        if training:
            report.add_note("Training needs gradients, so ComfyUI's own attention ran. No action is needed.")
        elif parts and not takers:
            report.add_note(
                "This model computes attention itself and never calls ComfyUI's, so SagePatch cannot speed that up. "
                "If its loader has a setting for attention, use that."
            )
    return report.as_text(), report.as_data(), bool(report.redone) or unexplained


def _compile(parts: Sequence[CompilePart], is_idle: bool, training: bool) -> tuple[str, dict[str, Any], bool]:
    report = CompileReport(check_failed=any(part.check_failed for part in parts))
    for part in parts:
        report.add(part.report)
    if training:
        report.fallbacks["The model"] = TRAINING
    elif parts and is_idle and not (report.compiled_calls or report.eager_calls):
        notices.say_once(
            "No block reached Compile Model, most likely because another compile node took them. Remove one of the two."
        )
    for block, cause in report.fallbacks.items():
        notices.say_once(f"{block} runs uncompiled, with the same result: {cause}.")
    text = f"SagePatch compile: {report.compiled_calls} block calls ran compiled, {report.eager_calls} uncompiled."
    if report.graphs:
        text += f" {report.graphs} new graphs in {report.seconds:.1f} s ({', '.join(dict.fromkeys(report.reasons))})."
    return text, dataclasses.asdict(report), False


def _with_replay(text: str, data: dict[str, Any], replays: Sequence[Replay | None]) -> tuple[str, dict[str, Any]]:
    calls = sum(replay.calls for replay in replays if replay)
    refusal = next((f"the model {replay.refusal}" for replay in replays if replay and replay.refusal), None)
    if calls:
        text += f" {calls} model calls were replayed from a CUDA graph."
    if refusal:
        text += f" Replay is off, as {refusal}. The picture is the same; no action is needed."
    return text, {**data, "replayed_calls": calls, "not_replayed": refusal}


def _dtype_failure(model: BaseModel) -> str:
    dtype = model.get_dtype_inference()
    cure = "Check the model file, LoRAs and conditioning."
    if dtype == torch.float16:
        cure = "Start ComfyUI without --fast or --fp16-unet, or set bf16 with the ModelComputeDtype node."
    return (
        f"Exact attention gives NaN or infinity here too: the model's dtype ({str(dtype).removeprefix('torch.')}) "
        f"or its inputs failed, not SagePatch. {cure}"
    )
