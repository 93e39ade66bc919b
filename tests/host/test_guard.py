"""On the CPU the accumulation flag changes no result, so these tests watch the flag itself."""

import threading

import comfy.model_management
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers import set_torch_compile_wrapper

from sagepatch.compile_patches import config
from support.host import Fixture, compiled, guarded, with_override

matmul = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def _accumulation_on():
    matmul.allow_fp16_accumulation = True
    yield
    matmul.allow_fp16_accumulation = False


def watching(model, action):
    """Calls `action` inside each model call."""
    model = model.clone()
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda executor, *a, **k: (action(), executor(*a, **k))[1])
    return model


def flags_seen(fixture, model, **options):
    seen = []

    def look():
        seen.append((matmul.allow_fp16_accumulation, torch._inductor.config.emulate_precision_casts))

    log = fixture.sample(watching(model, look), **options).log
    assert not torch._inductor.config.emulate_precision_casts
    return seen, log


@pytest.mark.parametrize(
    ("patch", "inside", "words"),
    [
        (lambda model: guarded(model, "disable"), False, "turned off while this model runs"),
        (lambda model: guarded(model, "warn"), True, "set the guard to `disable`"),
        (lambda model: compiled(model, fp16_accumulation="disable"), False, "turned off while this model runs"),
        (lambda model: compiled(model, fp16_accumulation="warn"), True, "set the guard to `disable`"),
        (compiled, True, "kept for its speed"),
    ],
)
def test_actions(wan, graphs, patch, inside, words):
    seen, log = flags_seen(wan, patch(wan.model))
    assert seen == [(inside, True)] * 2 and matmul.allow_fp16_accumulation and log.count(words) == 1
    assert words not in flags_seen(wan, patch(wan.model))[1]


def test_error(wan):
    with pytest.raises(RuntimeError, match=r"fp16 accumulation is on .* Set its action to `disable`"):
        wan.sample(guarded(wan.model, "error"))
    matmul.allow_fp16_accumulation = False
    assert wan.sample(guarded(wan.model, "error")).log == "" and not matmul.allow_fp16_accumulation


def test_auto_turns_it_off_once_a_check_fails(wan, graphs):
    graphs.backend = lambda graph: lambda *inputs: [x * 2 for x in graph(*inputs)]
    assert [flag for flag, _ in flags_seen(wan, compiled(wan.model))[0]] == [True, False]


def test_auto_turns_it_off_without_emulation(small, graphs, monkeypatch):
    monkeypatch.setattr(config, "EMULATION", {(config.INDUCTOR, "a_setting_that_this_torch_lacks"): True})
    wan = small("wan", torch.float16)
    seen, log = flags_seen(wan, compiled(wan.model))
    assert [flag for flag, _ in seen] == [False, False] and "Update torch" in log


def test_a_flag_that_another_node_turns_on_in_mid_run(wan):
    matmul.allow_fp16_accumulation = False
    turn_on = lambda *_: setattr(matmul, "allow_fp16_accumulation", True)  # noqa: E731
    seen, log = flags_seen(wan, guarded(wan.model), callback=turn_on)
    assert [flag for flag, _ in seen] == [False, False] and "turned off" in log and matmul.allow_fp16_accumulation


@pytest.mark.parametrize("error", [ValueError, comfy.model_management.InterruptProcessingException])
def test_restored_after_an_error_or_a_cancel(wan, error):
    def fail():
        raise error

    with pytest.raises(error):
        wan.sample(watching(guarded(wan.model), fail))
    assert matmul.allow_fp16_accumulation and not torch._inductor.config.emulate_precision_casts


def test_the_last_of_two_threads_restores_it(wan):
    """The first to enter leaves first, which is the order that breaks a plain save and restore."""
    other, inside, may_leave, seen = Fixture("wan"), threading.Event(), threading.Event(), []

    def second_call():
        inside.set()
        may_leave.wait(60)
        seen.append((matmul.allow_fp16_accumulation, torch._inductor.config.emulate_precision_casts))

    second = threading.Thread(
        target=other.sample, args=(watching(guarded(other.model), second_call),), kwargs={"steps": 1}
    )
    wan.sample(watching(guarded(wan.model), lambda: (second.start(), inside.wait(60))), steps=1)
    may_leave.set()
    second.join()
    assert seen == [(False, True)]
    assert matmul.allow_fp16_accumulation and not torch._inductor.config.emulate_precision_casts


def test_it_says_when_fast_has_put_a_bf16_model_into_fp16(small, monkeypatch):
    words, half = "--fast has put Flux, a bf16 model, into fp16", small("flux", torch.float16)
    assert words not in half.sample(guarded(half.model)).log
    monkeypatch.setattr(comfy.model_management, "PRIORITIZE_FP16", True)
    assert words not in small("flux").sample(guarded(small("flux").model)).log
    assert words in half.sample(guarded(half.model)).log


def test_our_own_graphs_are_never_taken_for_unguarded_ones(graphs):
    broken = torch.compiler.disable(lambda attention, *args, **kwargs: attention(*args, **kwargs))
    wan, half = Fixture("wan"), Fixture("wan", torch.float16)
    wan.sample(compiled(with_override(wan.model, broken)), steps=1)
    assert "without the guard" not in half.sample(compiled(half.model), steps=1).log
    set_torch_compile_wrapper(theirs := wan.model.clone(), "eager")
    wan.sample(theirs, steps=1)
    wan.sample(guarded(wan.model), steps=1)
    assert "without the guard" in half.sample(guarded(half.model), steps=1).log
