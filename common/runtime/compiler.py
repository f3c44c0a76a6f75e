"""Source to PTX and machine code, through NVRTC. It needs no GPU and no CUDA toolkit.

`cupy.RawModule(code=...)` could compile too, but it forces flush-to-zero, adds an `-arch` of its
own, and leaves headers out of its cache key.
"""

import functools
import gc
import multiprocessing
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import CompileError, FlashStepsError
from .source import Source
from .storage import cached

_OPTIONS = ("-std=c++20", "--ptxas-options=-v")
_MOST_LOG_LINES = 20

WORKERS = min(os.cpu_count() or 1, 16)

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Binary:
    ptx: str
    log: str
    cubin: bytes
    """Machine code. It is empty for a virtual architecture such as `compute_80`."""


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = _nvrtc().nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise FlashStepsError(
            "NVRTC, the CUDA compiler, could not be loaded. Install matching versions of the packages "
            "cuda-bindings and nvidia-cuda-nvrtc."
        ) from error
    return major, minor


def compile_source(source: Source, arch: str, defines: Mapping[str, object], line_info: bool = True) -> Binary:
    """Compile for `sm_XX`, or to PTX alone for `compute_XX`. Results are cached on disk."""
    options = (f"-arch={arch}", *_OPTIONS, *(f"-D{name}={value}" for name, value in sorted(defines.items())))
    if line_info:
        options += ("-lineinfo",)
    if nvrtc_version() >= (12, 9):
        options += ("--no-cache",)  # A hit in NVRTC's own cache would leave the register count out of the log.
    entry = cached((source, options, nvrtc_version()), lambda: zlib.compress(_compile(source, options), 1))
    ptx, log, cubin = zlib.decompress(entry).split(b"\0", 2)
    return Binary(ptx.decode(), log.decode(errors="replace"), cubin)


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item], processes: bool = False) -> Iterator[Result]:
    """`map`, on all cores. Threads suffice for NVRTC and for large NumPy calls, which run without Python's lock.

    The emulator holds that lock, so long work on it asks for `processes`.
    """
    pool = _process_pool() if processes else ThreadPoolExecutor(WORKERS)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _process_pool() -> ProcessPoolExecutor:
    """A decoded kernel is many small objects that never die, so the workers seldom look for garbage."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The workers already fill the cores.
    return ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn"), gc.set_threshold, (100_000,))


def _compile(source: Source, options: tuple[str, ...]) -> bytes:
    """The PTX, the log and the cubin, with a zero byte after each of the first two."""
    nvrtc = _nvrtc()
    names = [name.encode() for name, _ in source.headers]
    texts = [text.encode() for _, text in source.headers]
    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), source.name.encode(), len(names), texts, names)

    def output(get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        buffer = bytearray(get_size(program)[1])
        if buffer:
            get(program, buffer)
        return bytes(buffer)

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
        if failed:
            lines = re.sub(r"\n\s*\n", "\n", log.decode(errors="replace")).strip().splitlines()
            first = next((i for i, line in enumerate(lines) if re.search(r"\berror( #\S+| *):", line)), 0)
            report = "\n".join(lines[first:][:_MOST_LOG_LINES])  # Warnings could crowd the error out.
            if "could not open source file" in report:
                report += (
                    "\nOnly headers beside the file or in common/cuda can be included, with their names in quotes. "
                    "printf, assert and the math functions need no header."
                )
            raise CompileError(f"{source.name} does not compile. Mend the first error below.\n{report}")
        ptx = output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
        return b"\0".join([ptx, log, output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)])
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc
