"""wgmma: the asynchronous matrix product of a warpgroup, which is four adjacent warps.

The product is computed at once here, each warp doing its own 16 rows. What is modelled is the rule:
until a warp has committed it and waited, its registers and its shared memory must be left alone.
"""

import numpy as np

from ...errors import UnsupportedError
from ..group import WARP, Fault
from ..ptx import Operand, Register
from ..threads import Threads, elements_of
from .matrix import by_register, operand_from_fragments
from .registry import instruction, whole_warp
from .rounding import widen
from .tma import CHUNK_BYTES, ROW_BYTES, swizzled


@instruction(
    "wgmma.mma_async.sync.aligned.m64n(n=[0-9]+)k16.f32.(type=f16|bf16).(?P=type)",
    "wgmma",
    members=whole_warp,
    shared_width=lambda **modifiers: CHUNK_BYTES,
)
def multiply_async(
    t: Threads, d: Operand, a: Operand, b: Operand, add: Operand, *flags: int, n: str, type: str
) -> None:
    """D = A B^T, plus D if `add`. The flags are the signs of A and B, and then whether each is transposed.

    A is a descriptor or four fragments. Register 4j + i of D is element i of the mma accumulator for
    columns 8j to 8j + 7.
    """
    require_warpgroups(t)
    sign_a, sign_b, *transposed = flags
    if isinstance(a, tuple):
        A = operand_from_fragments(t, a, type, height=2)
    elif transposed[0]:
        A = _read_transposed(t, a, type, t.active.ids[::WARP, None] // WARP % 4 * 2 + np.arange(2))
    else:
        A = read_matrix(t, a, type, t.active.ids[::WARP, None] // WARP % 4 * 16 + np.arange(16))
    columns = np.arange(int(n))
    B = _read_transposed(t, b, type, columns[: int(n) // 8]) if transposed[-1] else read_matrix(t, b, type, columns)

    product = by_register(sign_a * sign_b * (A @ B.swapaxes(1, 2)))
    write_accumulator(t, d, a, np.where(t.read(add, "pred"), read_accumulator(t, d) + product, product))


@instruction("wgmma.commit_group.sync.aligned", "wgmma wait", members=whole_warp)
def commit(t: Threads) -> None:
    t.hazards.products.commit(t.active)


@instruction("wgmma.wait_group.sync.aligned", "wgmma wait", members=whole_warp)
def wait(t: Threads, pending: int) -> None:
    t.hazards.products.wait(t.active, pending)


@instruction("wgmma.fence.sync.aligned|setmaxnreg.(?:inc|dec).sync.aligned.u32", "wgmma wait", members=whole_warp)
def manage_registers(t: Threads, *unused: Operand) -> None:
    """Registers here are unlimited, and a write to one is visible at once."""


def require_warpgroups(t: Threads) -> None:
    t.require_whole_warps()
    if t.hazards.warps % 4:
        raise Fault(t.active.ids[0], "wgmma needs whole warpgroups of 128 threads")


def read_accumulator(t: Threads, d: Operand) -> np.ndarray:
    """[registers, threads]. Another wgmma may use it while it is busy, so the checks are skipped."""
    return np.array([register[t.active.index] for register in _registers(t, d)])


def write_accumulator(t: Threads, d: Operand, a: Operand, values: np.ndarray) -> None:
    """It is busy from now on, and so is A if that is in registers."""
    for register, row in zip(_registers(t, d), values, strict=True):
        register[t.active.index] = row
    t.hold_registers(d, readable=False)
    if isinstance(a, tuple):
        t.hold_registers(a, readable=True)


def _registers(t: Threads, d: Operand) -> list[np.ndarray]:
    return [t.register(one).view(np.float32) for one in elements_of(d) if isinstance(one, Register)]


def read_matrix(t: Threads, descriptor: Operand, type: str, rows: np.ndarray) -> np.ndarray:
    """K-major: a row's 16 elements are two adjacent chunks, and every 8 rows are one stride further on."""
    start, _, stride = _fields(t, descriptor)
    addresses = (start + rows // 8 * stride + rows % 8 * ROW_BYTES)[:, :, None] + [0, CHUNK_BYTES]
    return _read_chunks(t, addresses, type)


def _read_transposed(t: Threads, descriptor: Operand, type: str, chunks: np.ndarray) -> np.ndarray:
    """MN-major: the 16 summed indices are the rows, and every 64 columns are one leading offset further on."""
    start, leading, stride = _fields(t, descriptor)
    rows = np.arange(16)
    across = chunks // 8 * leading + chunks % 8 * CHUNK_BYTES
    return _read_chunks(
        t, (start + rows // 8 * stride + rows % 8 * ROW_BYTES)[:, :, None] + across[:, None], type
    ).swapaxes(1, 2)


def _fields(t: Threads, descriptor: Operand) -> list[np.ndarray]:
    """Each warp's start address, leading byte offset and stride byte offset, as columns."""
    bits = t.read_each(descriptor, "s64")[::WARP, None]
    if (bits >> 46 != 1 << 16).any():
        raise UnsupportedError("the emulator knows only descriptors with the 128-byte swizzle and no base offset")
    return [(bits >> shift & 0x3FFF) * CHUNK_BYTES for shift in (0, 16, 32)]


def _read_chunks(t: Threads, addresses: np.ndarray, type: str) -> np.ndarray:
    """[warps, rows, elements] in FP32, from unswizzled addresses as [warps, rows, chunks]."""
    threads, shared = t.active.ids[::WARP], t.spaces["shared"]
    positions = shared.locate(
        threads.repeat(addresses[0].size), swizzled(addresses.ravel()), CHUNK_BYTES, writing=False
    )
    t.hazards.start_async_read(t.pc, threads, positions, CHUNK_BYTES, t.hazards.products)
    return widen(shared.load(positions, CHUNK_BYTES).view(np.uint16), type).reshape(*addresses.shape[:2], -1)
