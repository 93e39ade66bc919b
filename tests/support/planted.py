"""A stand-in backend, for planting faults and watching what a kernel is handed."""

import itertools
import time
from dataclasses import replace

import torch

from sagepatch.attention.admission import AWKWARD_LENGTHS
from sagepatch.attention.backends import NATIVE
from sagepatch.attention.backends.base import Backend
from sagepatch.attention.kernels.reference import reference_attention
from sagepatch.attention.precision import Precision


def is_trial(call):
    return any(call.queries == queries or call.queries == call.keys == keys for queries, keys in AWKWARD_LENGTHS)


class Planted(Backend):
    """Exact attention, passed through `fault(out, call, number)`. It behaves in its trial unless told not to."""

    needs_gpu = False

    def __init__(self, name="planted", fault=None, grade="balanced", seconds=0.0, faulty_in_trial=False, **limits):
        self.name, self.fault, self._grade = name, fault, Precision[grade]
        self.seconds, self.faulty_in_trial = seconds, faulty_in_trial
        self.limits = replace(NATIVE.limits, **{"layouts": ("NHD", "HND"), **limits})
        self.handed = []

    def grade(self, device):
        return self._grade

    def run(self, operands, call, variant):
        q, k, v = (x if operands.layout == "NHD" else x.transpose(1, 2) for x in operands[:3])
        out, lse = reference_attention(q, k, v, call.mask, call.scale, call.causal, torch.float32)
        if not is_trial(call):
            self.handed.append(operands)
            time.sleep(self.seconds)
        if self.fault and (self.faulty_in_trial or not is_trial(call)):
            out = self.fault(out, call, len(self.handed))
        return out if operands.layout == "NHD" else out.transpose(1, 2), lse if call.wants_lse else None


def slow_down_native(monkeypatch, seconds):
    run = type(NATIVE).run
    monkeypatch.setattr(type(NATIVE), "run", lambda *arguments: time.sleep(seconds) or run(*arguments))


def with_named_kernels(monkeypatch, seconds, broken=None):
    """Stands in for torch's GPU kernels: each takes its `seconds`, and the `broken` one is wrong."""
    run = type(NATIVE).run

    def run_named(backend, operands, call, variant):
        time.sleep(seconds[variant])
        out, lse = run(backend, operands, call, "default")
        return out * (2 if variant == broken else 1), lse

    monkeypatch.setattr(type(NATIVE), "variants", lambda backend, call: sorted(seconds, key="default".__eq__))
    monkeypatch.setattr(type(NATIVE), "run", run_named)


def noise(out, call, number):
    return out + out.std() * torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)


def nan(out, call, number):
    out[0, 1, 0, 0] = torch.nan
    return out


def one_head(out, call, number):
    out[:, :, -1] *= -1
    return out


def last_rows(out, call, number):
    out[:, -3:] = 0
    return out


def raising(out, call, number):
    raise RuntimeError("no kernel image is available")


def out_of_memory(out, call, number):
    raise torch.OutOfMemoryError("CUDA out of memory")


def out_of_memory_with_two_heads(out, call, number):
    return out if call.heads == 1 else out_of_memory(out, call, number)


def from_call(first, fault):
    return lambda out, call, number: fault(out, call, number) if number >= first else out


def failing_once(function):
    """Only after its work, so that whatever it writes to has been written to."""
    calls = itertools.count()

    def failing(*args, **kwargs):
        result = function(*args, **kwargs)
        if next(calls) == 0:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    return failing
