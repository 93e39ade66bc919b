"""The child's side of `probing`: everything that imports torch or touches the GPU."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .probing import MARK, Answer


def main(scratch: str, names: Sequence[str]) -> None:
    # Libraries and compilers print what they like, in any code page. Only answers go to the real stdout.
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    for name in names:
        try:
            kind, *arguments = name.split()
            answer = PROBES[kind](*arguments) if kind in PROBES else _backend(name, scratch)
        except Exception as error:
            inner = getattr(error, "inner_exception", error)
            first_line = str(inner).strip().partition("\n")[0]
            answer = Answer("broken", f"{type(inner).__name__}: {first_line[:300]}")
            if "out of memory" in first_line.lower():
                answer = Answer("untried", "the GPU's memory is full; close ComfyUI and run this again")
        sys.stdout.flush()
        sys.stderr.flush()
        answers.write(MARK + json.dumps(dataclasses.asdict(answer)).encode() + b"\n")
        if answer.state == "broken":
            return  # The parent starts a new process for the rest.


def _device() -> Any:
    """Of several GPUs, the newest."""
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda", max(range(torch.cuda.device_count()), key=torch.cuda.get_device_capability))
    for kind in ("mps", "xpu"):
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return torch.device(kind)
    return torch.device("cpu")


def _torch() -> Answer:
    if importlib.util.find_spec("torch") is None:
        return Answer("absent", "torch is not installed")
    import torch

    facts = {"torch": str(torch.__version__), "cuda": torch.version.cuda or "", "rocm": torch.version.hip or ""}
    device = _device()
    if device.type != "cuda":
        return Answer("works", facts={**facts, "device": device.type})
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    generations = [0 if torch.version.hip else 10 * gpu.major + gpu.minor for gpu in gpus]
    names = [
        f"{gpu.name} ({f'sm{generation}, ' if generation else ''}{gpu.total_memory / 2**30:.0f} GiB)"
        for gpu, generation in zip(gpus, generations, strict=True)
    ]
    return Answer("works", facts={**facts, "device": "cuda", "gpu": ", ".join(names), "generation": max(generations)})


def _pack() -> Answer:
    from ..attention.backends import BACKENDS
    from ..runtime.storage import cache_folder

    return Answer("works", facts={"backends": list(BACKENDS), "cache": str(cache_folder())})


def _triton() -> Answer:
    import torch

    from ..attention.backends.base import interpreted

    device = _device()
    if importlib.util.find_spec("triton") is None:
        return Answer("absent", "it is not installed")
    if device.type != "cuda" and not interpreted(device):
        return Answer("unsuited", "there is no GPU for it to compile for")
    from .probe_kernel import double

    x = torch.arange(64.0, device=device)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        double[(1,)](x, 64)
    if x.tolist() != list(range(0, 128, 2)):
        return Answer("broken", "a test kernel gave a wrong result")
    return Answer("works", "its interpreter runs a kernel" if interpreted(device) else "it compiles and runs a kernel")


def _inductor() -> Answer:
    import torch

    from ..compile_patches import config
    from ..compile_patches.cache import cache_in
    from ..runtime.storage import cache_folder

    def gated(x: torch.Tensor) -> torch.Tensor:
        return x * x.sigmoid() + 1

    device, graphs = _device(), []

    def inductor(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return importlib.import_module("torch._inductor").compile(graph, inputs)

    x = torch.linspace(-3, 3, 64, device=device)
    with cache_in(cache_folder() / "c").in_use(), config.applied(config.SAFE):
        result = torch.compile(gated, backend=inductor)(x)
    if not graphs:
        return Answer("untried", "compiling is switched off, by TORCH_COMPILE_DISABLE or TORCHDYNAMO_DISABLE")
    if not torch.allclose(result, gated(x), atol=1e-4):
        return Answer("broken", "a compiled function gave a wrong result")
    return Answer("works", f"it compiles for the {device.type} device")


def _backend(name: str, scratch: str) -> Answer:
    import torch

    from ..attention import admission, crashes
    from ..attention.backends import BACKENDS, SPARSE
    from ..attention.backends.base import Candidate, LibraryError
    from ..attention.call import Call
    from ..runtime import storage

    backend, device = BACKENDS[name], _device()
    if problems := backend.device_problems(device):
        return Answer("unsuited", "; ".join(problems))
    if not backend.automatic and backend is not SPARSE:
        return Answer("untried", "it downloads code, which happens only when you choose it in the node")
    try:
        backend.library()
    except LibraryError as error:
        return Answer("broken" if error.__cause__ else "absent", str(error))
    if problems := backend.library_problems(device):
        return Answer("absent", "; ".join(problems))
    if crash := crashes.earlier_crash(backend, device):
        return Answer("broken", crash, {"crashes": str(storage.cache_folder() / "crashes")})
    dtypes = backend.limits_on(device).dtypes
    x = torch.empty(1, 128, 2, 128, device=device, dtype=torch.float16 if torch.float16 in dtypes else dtypes[0])
    plain, objections = Call(x, x, x, None, 1.0), []
    # A trial that is cut short leaves a mark in the cache, for which ComfyUI would leave the backend out.
    with _cache_moved_to(scratch):
        for variant in backend.variants(plain):
            if (objection := admission.objection(Candidate(backend, variant), plain)) is None:
                return Answer("works", f"it passed its self-test (precision `{backend.grade(device).name}`)")
            objections.append(objection)
    return Answer("broken", objections[0])


def _speeds(*backends: str) -> Answer:
    import torch

    from .bench import attention

    device = _device()
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return Answer("works", attention.short_table(backends, device), {"invitation": attention.INVITATION})


@contextlib.contextmanager
def _cache_moved_to(folder: str) -> Iterator[None]:
    earlier, os.environ["SAGEPATCH_CACHE"] = os.environ.get("SAGEPATCH_CACHE", ""), folder
    try:
        yield
    finally:
        os.environ["SAGEPATCH_CACHE"] = earlier


# Words after the name are arguments. Any other name is a backend's.
PROBES: dict[str, Callable[..., Answer]] = {
    "torch": _torch,
    "pack": _pack,
    "triton": _triton,
    "inductor": _inductor,
    "speeds": _speeds,
}
