"""Serves one call: runs the chosen kernel, checks it when due, and redoes it with a safer one if it failed."""

import functools
import logging
import math

import torch

from ..runtime.errors import NOT_FINITE, OUT_OF_MEMORY, as_fault, is_gpu_fault, is_out_of_memory
from . import alarms, checking, repair, selection
from .backends import NATIVE
from .backends.base import Candidate
from .call import Call, Result
from .handover import handed_layout, run_candidate, run_in_head_groups
from .precision import Precision
from .request import INHERITED, Request, require
from .run import NO_BLOCK, Layer, ModelCall, Run, current_model_call

log = logging.getLogger("sagepatch")
# A layer is checked twice in 20 steps. Odd, to reach both halves of classifier-free guidance if they run apart.
CHECK_INTERVAL = 19
# Without a fused kernel SDPA holds every score in memory. This holds a few rows of one head.
IN_CHUNKS = Candidate(NATIVE, "math")


def serve(call: Call, request: Request, block: int = NO_BLOCK) -> Result:
    """`block` overrides the block that the current model call was last told of."""
    model_call = current_model_call()
    if request.layout == INHERITED.layout:
        inherited = Request() if model_call is None else model_call.request
        request = inherited.as_exact() if request.precision == "exact" else inherited
    if 0 in (*call.q.shape[:3], call.keys, call.v.shape[3]):
        require(request, call.device)
        out, lse = call.empty_result()
        return out.zero_(), None if lse is None else lse.fill_(-torch.inf)
    if model_call is not None:
        if block != NO_BLOCK and block != model_call.block:
            model_call.enter_block(block)
        return _serve_layer(call, request, model_call)
    alone = Run()
    result = _serve_layer(call, request, ModelCall(alone))
    for backend, fault, replacement in alone.report.redone:
        _warn_once(f"SagePatch: {backend} {fault}, so the call was redone with {replacement}. No action is needed.")
    return result


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _serve_layer(call: Call, request: Request, model_call: ModelCall) -> Result:
    run = model_call.run
    if model_call.block in model_call.exact_blocks or call.keys in model_call.exact_keys:
        request = request.as_exact()
    route = selection.route_for(call, request, run.report, run.irregular)
    chosen = route.kernel(run.checking_ms)
    # The chosen kernel is part of the layer, so what is demoted or due never crosses streams or precisions.
    kind = (call.device, route.label, chosen, request.precision)
    layer = run.layer(model_call.step, model_call.block, model_call.position, *kind)
    model_call.position += 1
    candidate = layer.demoted_to or chosen
    if model_call.rehearsing or not model_call.deferring:
        layer.forget_unsound_input()
    # A rehearsal leaves the verdict standing, so the GPU redoes it as it did the call that is rehearsed.
    if not model_call.rehearsing and (fault := run.take_earlier_fault(layer)):
        candidate = _demote(layer, candidate, fault, call, request, run)
    call.frees_inputs = call.owns_inputs and _may_free_inputs(candidate, call, request, layer, model_call)
    while isinstance(outcome := _attempt(candidate, call, request, layer, model_call), str):
        if call.frees_inputs:
            outcome = _leave_to_the_repeat(outcome, call, layer, model_call)
            break
        candidate = _demote(layer, candidate, outcome, call, request, run)

    if not model_call.rehearsing:
        layer.calls += 1
        model_call.served += 1
        run.report.add_call(candidate.name, route.label, route.passed_over, route.milliseconds)
        if request.layout != "auto":
            layout = handed_layout(candidate.backend.limits_on(call.device), request)
            if layout != request.layout:
                run.report.add_note(f"{candidate.backend.name} has one layout, {layout}, and was handed that.")
    return outcome


def _may_free_inputs(candidate: Candidate, call: Call, request: Request, layer: Layer, model_call: ModelCall) -> bool:
    """Only while the whole model call can be repeated, since nothing else could then redo the call."""
    repeatable = model_call.deferring and not model_call.rehearsing and model_call.run.checks
    handed_as_it_is = layer.head_groups == 1 and request.layout != "HND" and request.permute_fix == "auto"
    return (
        repeatable
        and handed_as_it_is
        and layer.repairer is None
        and candidate.backend.gains_by_freeing(call)
        and not selection.capturing(call.device)
        and not model_call.may_hold_a_cache()
    )


def _leave_to_the_repeat(fault: str, call: Call, layer: Layer, model_call: ModelCall) -> Result:
    """Raises the layer's flag. The zeros only carry the model to the end of a call that is thrown away."""
    layer.fault_without_inputs, flags = fault, model_call.run.alarms(call.device)
    flags.slot(layer.number).fill_(1)
    flags.wait_for_work_so_far()
    model_call.unread.add(call.device)
    out, lse = call.empty_result()
    return out.zero_(), lse


def _attempt(candidate: Candidate, call: Call, request: Request, layer: Layer, model_call: ModelCall) -> Result | str:
    """The result, or what went wrong."""
    run, backend = model_call.run, candidate.backend
    run.backends_used.add((backend, call.device))
    checked = run.checks and not selection.capturing(call.device)
    repairer = flags = sample = call.alarm = None
    if checked and model_call.deferring:
        if backend is not NATIVE and not call.frees_inputs:
            repairer = run.equip(layer, backend, call, request.precision)
        if repairer is None:
            flags = run.alarms(call.device)
            call.alarm = flags.slot(layer.number)
        else:
            call.alarm = repairer.alarm
    try:
        if checked and backend is not NATIVE and _check_is_due(layer, model_call):
            with run.irregular():
                sample = checking.Sample(call, layer.turn)
            layer.checked_rows = len(sample.rows)
        if layer.head_groups > 1:
            result = run_in_head_groups(candidate, call, request, layer.head_groups)
        else:
            result = run_candidate(candidate, call, request)
        if call.alarm is not None and not backend.sets_alarm:
            alarms.watch(result[0], call.alarm)
        if repairer is None:
            if checked and (fault := _fault(result, sample, backend is NATIVE, call, request, layer, model_call)):
                return fault
        elif sample is not None:
            with run.irregular():
                repairer.set_error(sample.error_of(result))
    except Exception as error:
        if is_gpu_fault(error) or _nothing_is_left(candidate, error, call, layer):
            raise
        return as_fault(error)

    if repairer is not None:
        try:
            repairer.redo_if_failed(result[0], call)
        except Exception as error:  # No fault of the backend's.
            repair.give_up_after(error, call)
            layer.start_over()
            del result
            return _attempt(candidate, call, request, layer, model_call)
    if flags is not None:
        if backend is not NATIVE:  # Nothing could replace torch's own kernel, so its flag need not hold up the step.
            flags.wait_for_work_so_far()
        model_call.unread.add(call.device)
    return result


def _nothing_is_left(failed: Candidate, error: Exception, call: Call, layer: Layer) -> bool:
    if is_out_of_memory(error):
        return failed == IN_CHUNKS and layer.head_groups >= call.kv_heads
    return failed in (selection.last_resort(call), IN_CHUNKS)


def _fault(
    result: Result,
    sample: checking.Sample | None,
    native: bool,
    call: Call,
    request: Request,
    layer: Layer,
    model_call: ModelCall,
) -> str | None:
    """The checks that wait for the GPU."""
    run, (out, lse) = model_call.run, result
    # torch's own kernel is looked at only to find out why a model call is being repeated.
    if not model_call.deferring and (run.report.repeated_model_calls or not native) and not checking.is_finite(out):
        if not native:
            exact, _ = run_candidate(selection.exact(call, request, run.report), call, request)
            if checking.is_finite(exact):
                return NOT_FINITE
            out.copy_(exact)
        run.exact_was_not_finite = True
        return None
    if lse is not None and not native and not (lse < math.inf).all():
        return "gave an LSE of NaN or infinity"
    if sample is None:
        return None
    with run.irregular():
        error = sample.error_of(result).item()
    if error == math.inf:
        layer.verified = False
        # Output that is not finite sets its flag, and is dealt with when the model call is repeated.
        return "hid NaN or infinity in its input" if checking.is_finite(out) else None
    return run.judge(layer, error, Precision[request.precision].bound(out.dtype))


def _demote(layer: Layer, failed: Candidate, fault: str, call: Call, request: Request, run: Run) -> Candidate:
    """Moves the layer to a safer kernel for the rest of the run."""
    if fault == OUT_OF_MEMORY and layer.head_groups < call.kv_heads:
        layer.head_groups *= 4
        safer, replacement = failed, f"{failed.backend.name} in head groups"
    else:
        layer.head_groups = 1
        if failed.backend is NATIVE:
            general = selection.last_resort(call)
            safer = IN_CHUNKS if failed == general else general
        elif fault == OUT_OF_MEMORY:
            safer = selection.exact(call, request, run.report)
        else:
            safer = selection.next_safer(failed, call, request, run.report)
        replacement = safer.backend.name
    run.report.add_redo(failed.backend.name, fault, replacement, layer.name)
    layer.demoted_to = safer
    layer.start_over()
    return safer


def _check_is_due(layer: Layer, model_call: ModelCall) -> bool:
    """Until it passes, throughout its first step, then at intervals, staggered so that every step checks some."""
    in_first_step = model_call.step is not None and model_call.step == layer.first_step
    return not model_call.rehearsing and (not layer.verified or in_first_step or layer.turn % CHECK_INTERVAL == 0)
