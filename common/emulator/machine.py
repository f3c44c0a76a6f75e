"""Runs a kernel: lays out its variables, cuts the grid into batches, and steps through each batch."""

import math
from collections.abc import Sequence

import numpy as np

from ..errors import FlashStepsError, InputError, KernelError, UnsupportedError
from .counters import Counts, Event
from .group import WARP, Fault, Group
from .hazards import Hazards
from .instructions import Step, decode
from .memory import GlobalSpace, PrivateSpace, Region
from .ptx import parse_entry, round_up
from .scheduler import Scheduler
from .threads import Threads

Dimensions = tuple[int, ...]

# Blocks run a batch at a time, in order, so memory does not grow with the grid.
BATCH_THREADS = 8192
BATCH_SHARED_BYTES = 4 << 20

MOST_STEPS = 20_000_000
"""Instructions that one batch may step through before it is taken to be in an endless loop."""

MOST_TRACED_EVENTS = 200_000


class Program:
    """A kernel's PTX, decoded once and ready to run. `file` is the source's name, for reports."""

    def __init__(self, ptx: str, name: str, file: str) -> None:
        entry = parse_entry(ptx, name, file)
        self.variables = entry.variables
        self.steps = [decode(instruction) for instruction in entry.instructions]
        self.cell_bytes = min((step.shared_width for step in self.steps if step.shared_width), default=16)

    def run(
        self,
        grid: Dimensions,
        block: Dimensions,
        arguments: Sequence[bytes],
        regions: Sequence[Region],
        smem_bytes: int = 0,
        counts: Counts | None = None,
        reverse: bool = False,
    ) -> None:
        """Run the grid on this process's memory, of which the kernel may touch only `regions`."""
        addresses, storage = self.place_host_variables(arguments)
        own = [
            Region(name, addresses[name], len(data), self.variables[name].space == "global")
            for name, data in storage.items()
        ]
        memory = GlobalSpace([*regions, *own])
        shared_bytes = self.place_private_variables("shared", addresses) + smem_bytes
        local_bytes = self.place_private_variables("local", addresses)
        threads = round_up(math.prod(block), WARP)
        per_batch = max(1, min(BATCH_THREADS // threads, BATCH_SHARED_BYTES // max(1, shared_bytes)))

        for first in range(0, math.prod(grid), per_batch):
            blocks = np.arange(first, min(first + per_batch, math.prod(grid)))
            alive = np.tile(np.arange(threads) < math.prod(block), (len(blocks), 1))
            shared = PrivateSpace("shared", shared_bytes, alive.size, threads)
            spaces = {"global": memory, "const": memory, "param": memory, "shared": shared}
            spaces["local"] = PrivateSpace("local", local_bytes, alive.size, 1)
            hazards = Hazards(len(blocks), threads, shared.pitch, self.cell_bytes, lambda pc: self.steps[pc].site)
            symbols = {**addresses, **_special_registers(grid, block, blocks, threads)}
            batch = Threads(Scheduler(alive, reverse), spaces, hazards, symbols)
            try:
                with np.errstate(all="ignore"):
                    self.run_batch(batch, counts, traced=first == 0)
            except Fault as fault:
                index, thread = divmod(fault.thread, threads)
                who = f"block {blocks[index]}, warp {thread // WARP}, lane {thread % WARP}"
                raise KernelError(f"{self.steps[batch.pc].site}, {who}: {fault}.") from None
            except FlashStepsError as error:
                raise UnsupportedError(f"{self.steps[batch.pc].site}: {error}. Run it on a GPU.") from None

    def run_batch(self, batch: Threads, counts: Counts | None, traced: bool) -> None:
        scheduler = batch.scheduler
        for _ in range(MOST_STEPS):
            if not (turn := scheduler.pop()):
                return self.check_for_deadlock(batch)
            batch.pc, batch.active = turn
            step = self.steps[batch.pc]
            everyone = step.guard is None and step.members is None
            if not (group := batch.active if everyone else self.participants(batch, step)):
                continue
            batch.active = group
            if counts is not None:
                batch.metrics, batch.event = counts.table[step.site, step.kind], None
                batch.metrics["instructions"] += len(group.warps)
                if traced and group.ids[0] < WARP and len(counts.trace) < MOST_TRACED_EVENTS:
                    batch.event = Event(step.opcode, step.kind, step.site)
                    counts.trace.append(batch.event)
            step.handler(batch, *step.operands)
            if step.falls_through:
                scheduler.resume(batch.pc + 1, group)
        raise Fault(batch.active.ids[0], f"still running after {MOST_STEPS:,} instructions; the loop may never end")

    @staticmethod
    def participants(batch: Threads, step: Step) -> Group | None:
        """The active threads, less those whose guard is false and those that must wait for their warp."""
        group: Group | None = batch.active
        if step.guard:
            group, skipping = batch.active.split(batch.read(step.guard, "pred"))
            batch.scheduler.resume(batch.pc + 1, skipping)
        if group is None or (mask := step.members) is None:
            return group

        def members(arrived: Group) -> np.ndarray:
            batch.active = arrived
            return batch.read(mask, "b32")

        return batch.scheduler.gather(batch.pc, group, members)

    def check_for_deadlock(self, batch: Threads) -> None:
        if stalled := batch.scheduler.stalled():
            places = "; ".join(f"{group.size} at {self.steps[pc].site}" for pc, group in stalled)
            batch.pc, group = stalled[0]
            raise Fault(group.ids[0], f"deadlock: every thread is waiting for another ({places})")

    def place_host_variables(self, arguments: Sequence[bytes]) -> tuple[dict[str, int], dict[str, np.ndarray]]:
        """Give memory to the parameters and to the module's global and constant variables."""
        parameters = {name: v.size for name, v in self.variables.items() if v.space == "param"}
        if (given := [len(argument) for argument in arguments]) != list(parameters.values()):
            raise InputError(f"The kernel takes arguments of {list(parameters.values())} bytes, not {given}.")
        contents = {name: v.initial for name, v in self.variables.items() if v.space in ("global", "const")}
        storage = {}
        for name, content in (contents | dict(zip(parameters, arguments, strict=True))).items():
            spare = np.zeros(len(content) + self.variables[name].alignment, np.uint8)
            storage[name] = spare[-spare.ctypes.data % self.variables[name].alignment :][: len(content)]
            storage[name][:] = np.frombuffer(content, np.uint8)
        return {name: data.ctypes.data for name, data in storage.items()}, storage

    def place_private_variables(self, space: str, addresses: dict[str, int]) -> int:
        """Lay out shared or local variables, with dynamic shared memory last. Returns their size."""
        size = 0
        for name, variable in sorted(self.variables.items(), key=lambda item: item[1].size == 0):
            if variable.space == space:
                addresses[name] = round_up(size, variable.alignment)
                size = addresses[name] + variable.size
        return size


def _special_registers(
    grid: Dimensions, block: Dimensions, blocks: np.ndarray, threads: int
) -> dict[str, np.ndarray | int]:
    thread = np.tile(np.arange(threads), len(blocks))
    # There is no time here, so clocks stand still.
    registers: dict[str, np.ndarray | int] = {"%clock": 0, "%clock64": 0, "%globaltimer": 0, "WARP_SZ": WARP}
    registers |= {"%laneid": thread % WARP, "%warpid": thread // WARP, "%lanemask_lt": (1 << thread % WARP) - 1}
    for name, sizes, flat in (("tid", block, thread), ("ctaid", grid, np.repeat(blocks, threads))):
        for axis, size in zip("xyz", (*sizes, 1, 1), strict=False):
            flat, registers[f"%{name}.{axis}"] = np.divmod(flat, size)
            registers[f"%n{name}.{axis}"] = int(size)
    return registers
