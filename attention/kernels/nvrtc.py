"""Compiles CUDA source with the NVRTC that torch ships, and launches it through the driver. No toolkit is needed."""

import base64
import ctypes
import functools
import sys
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import torch

from ...runtime import storage
from ...runtime.torch_private import raw_stream

MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # Of the driver's CUfunction_attribute.
OUT_OF_MEMORY = 2  # Of its CUresult.


@functools.cache
def _compiler() -> ctypes.CDLL | None:
    major = (torch.version.cuda or "").partition(".")[0]
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    package = Path(torch.__file__).parent
    # Windows wheels keep it in torch, Linux wheels beside it, and other builds where the system finds it.
    for path in (*package.glob(f"lib/{name}"), *package.parent.glob(f"nvidia/*/lib/{name}"), name):
        try:
            if isinstance(path, Path):  # NVRTC opens this one by name alone, which works once it is loaded.
                for builtins in path.parent.glob("*nvrtc-builtins[!.]*.dll" if ".dll" in name else "*-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
        except OSError:
            continue
    return None


@functools.cache
def version() -> tuple[int, int]:
    """(0, 0) if this torch has no NVRTC."""
    major, minor = c_int(), c_int()
    if (compiler := _compiler()) is not None:
        compiler.nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def compile_to_cubin(source: Path, options: Sequence[str]) -> bytes:
    """From the cache folder, where it is stored with a digest: the driver may crash on a damaged one."""
    texts = [path.read_bytes() for path in (source, *sorted(source.parent.glob("*.cuh")))]
    path = storage.cache_folder() / "kernels" / f"{storage.digest(version(), options, texts)}.json"
    entry = storage.read_json(path)
    if entry.get("digest") != storage.digest(text := entry.get("cubin", "")):
        text = base64.b64encode(_compile(source, options)).decode()
        storage.write_json(path, {"cubin": text, "digest": storage.digest(text)})
    return base64.b64decode(text)


def _compile(source: Path, options: Sequence[str]) -> bytes:
    """Headers are those beside the source. They go as text, since NVRTC cannot open every Windows path."""
    compiler, program, size = _compiler(), c_void_p(), c_size_t()
    assert compiler is not None
    headers = sorted(source.parent.glob("*.cuh"))
    texts, names = _strings([path.read_bytes() for path in headers]), _strings([path.name.encode() for path in headers])
    compiler.nvrtcCreateProgram(byref(program), source.read_bytes(), source.name.encode(), len(headers), texts, names)
    try:
        if compiler.nvrtcCompileProgram(program, len(options), _strings([option.encode() for option in options])):
            compiler.nvrtcGetProgramLogSize(program, byref(size))
            compiler.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value + 1))
            raise RuntimeError(f"NVRTC could not compile {source.name}: {log.value.decode(errors='replace')}")
        compiler.nvrtcGetCUBINSize(program, byref(size))
        compiler.nvrtcGetCUBIN(program, cubin := ctypes.create_string_buffer(size.value))
        return cubin.raw
    finally:
        compiler.nvrtcDestroyProgram(byref(program))


def _strings(items: list[bytes]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(items))(*items)


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
    return driver


def _check(result: int) -> None:
    """Raises in torch's words, by which a shortage of memory and a fault of the GPU are recognised."""
    if result:
        _driver().cuGetErrorString(result, byref(text := c_char_p()))
        kind = torch.OutOfMemoryError if result == OUT_OF_MEMORY else RuntimeError
        raise kind(f"CUDA error: {(text.value or b'unknown error').decode()}")


class Kernel:
    """A kernel with one argument, a struct, loaded on one GPU. At every use that GPU's context is the thread's own."""

    def __init__(self, cubin: bytes, name: str, gpu: int, threads: int, shared_bytes: int) -> None:
        self._gpu, self._threads, self._shared_bytes, self._function = gpu, threads, shared_bytes, c_void_p()
        driver, module = _driver(), c_void_p()
        _check(driver.cuModuleLoadData(byref(module), cubin))
        _check(driver.cuModuleGetFunction(byref(self._function), module, name.encode()))
        _check(driver.cuFuncSetAttribute(self._function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes))

    def launch(self, programs: int, argument: bytes) -> None:
        """On torch's current stream. It neither waits nor allocates, so a CUDA graph can capture it."""
        sizes = (programs, 1, 1, self._threads, 1, 1, self._shared_bytes)
        _check(_driver().cuLaunchKernel(self._function, *sizes, raw_stream(self._gpu), byref(c_char_p(argument)), None))
