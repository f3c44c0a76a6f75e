"""Finds missing barriers and waits in shared memory, whether or not they changed the result.

Each warp has a clock that ticks at every barrier, and knows how far it has seen the other warps'
clocks: a vector clock. An access is stamped with its warp's clock. Another thread may touch the
same bytes only after its warp has seen that stamp, which takes a barrier between the two.
Each mbarrier has a clock too, for the copies that report to it.
"""

from collections.abc import Callable

import numpy as np

from .commit_groups import CommitGroups
from .group import WARP, Fault, Group
from .ptx import Site

NEVER_WRITTEN = np.iinfo(np.int32).max
IN_FLIGHT = NEVER_WRITTEN - 1
SEVERAL = -1  # in place of a thread, when more than one lane of a warp has read
MOST_MBARRIERS = 32


class Hazards:
    """Tracks the last write of each cell, and its last read by each warp.

    A cell is as wide as the kernel's narrowest access, so no two accesses share just part of one.
    """

    def __init__(self, blocks: int, threads: int, pitch: int, cell_bytes: int, site: Callable[[int], Site]) -> None:
        self.threads, self.warps, self.pitch = threads, threads // WARP, pitch
        self.cell_bytes, self.site = cell_bytes, site
        cells = blocks * pitch // cell_bytes
        self.now = np.ones(blocks * self.warps, np.int32)
        self.in_block = np.tile(np.arange(self.warps, dtype=np.int32), blocks)  # each warp's number in its block
        self.seen = np.zeros((blocks * self.warps, self.warps + MOST_MBARRIERS), np.int32)
        self.write_stamp = np.full(cells, NEVER_WRITTEN, np.int32)
        self.writer, self.write_clock, self.write_pc = np.zeros((3, cells), np.int32)
        self.unfenced = np.zeros(cells, bool)  # written by an ordinary store, with no proxy fence since
        self.read_stamp, self.reader, self.read_pc = np.zeros((3, cells, self.warps), np.int32)
        self.has_mbarriers = False
        self.copies, self.tma_stores, self.products = (CommitGroups(blocks * threads) for _ in range(3))

    # ---- Barriers

    def sync_warps(self, group: Group) -> None:
        self.seen[group.warps, group.warps % self.warps] = self.now[group.warps]
        self.now[group.warps] += 1

    def sync_block(self, released: np.ndarray) -> None:
        """The warps in the [blocks, threads] mask each learn all that any of them has seen."""
        self.sync_warps(Group(np.flatnonzero(released)))
        seen = self.seen.reshape(len(released), self.warps, -1)
        present = released.reshape(-1, self.warps, WARP).any(axis=2, keepdims=True)
        np.copyto(seen, (seen * present).max(axis=1, keepdims=True), where=present)

    def release(self, warps: np.ndarray) -> np.ndarray:
        """For an arrival at an mbarrier: all that each warp has seen, and all that it has done until now."""
        clocks = self.seen[warps]
        clocks[np.arange(len(warps)), warps % self.warps] = self.now[warps]
        self.now[warps] += 1
        return clocks

    # ---- Accesses. `threads` and `positions` have one entry for each thread that takes part.

    def read(self, pc: int, threads: np.ndarray, positions: np.ndarray, width: int, by_warp: bool = False) -> None:
        """`by_warp` is for ldmatrix, where the bytes go to other lanes than the one that names them."""
        cells, warps = self.cells(positions, width), threads // WARP
        self.check_after_write(threads, cells, "reads", by_warp)
        slots, now = cells * self.warps + self.in_block[warps], self.now[warps]
        stamps, readers = self.read_stamp.reshape(-1), self.reader.reshape(-1)
        if by_warp:
            readers[slots] = SEVERAL
        else:
            ids = threads.astype(readers.dtype)
            readers[slots] = np.where((stamps[slots] == now) & (readers[slots] != ids), SEVERAL, ids)
            readers[slots[readers[slots] != ids]] = SEVERAL
        stamps[slots] = now
        self.read_pc.reshape(-1)[slots] = pc

    def write(self, pc: int, threads: np.ndarray, positions: np.ndarray, width: int) -> np.ndarray:
        cells, warps = self.cells(positions, width), threads // WARP
        self.check_after_write(threads, cells, "writes", by_warp=False)
        self.check_after_read(threads, cells)
        self.writer[cells], self.write_pc[cells], self.unfenced[cells] = threads.astype(self.writer.dtype), pc, True
        self.write_clock[cells], self.write_stamp[cells] = self.in_block[warps], self.now[warps]
        return cells

    def publish(self, positions: np.ndarray, width: int) -> None:
        """A volatile store: the program orders it by its own means, so it races with nothing."""
        self.write_stamp[self.cells(positions, width)] = 0

    # ---- Asynchronous operations

    def start_copy(self, pc: int, threads: np.ndarray, positions: np.ndarray, width: int) -> None:
        """A cp.async that has been waited for counts as a write by its thread, made at the wait."""
        cells = self.write(pc, threads, positions, width)
        self.hold(self.write_stamp, cells, threads, self.copies)

    def write_by_tma(
        self, pc: int, threads: np.ndarray, positions: np.ndarray, width: int, clock: int, stamp: int
    ) -> None:
        """It is stamped by its mbarrier's clock, which counts phases, so only a wait there makes it visible."""
        cells = self.write(pc, threads, positions, width)
        self.writer[cells], self.write_clock[cells], self.write_stamp[cells] = SEVERAL, clock, stamp
        self.unfenced[cells] = False

    def start_async_read(
        self, pc: int, leaders: np.ndarray, positions: np.ndarray, width: int, groups: CommitGroups
    ) -> None:
        """A read by wgmma or by a TMA store. It goes on until it has been waited for.

        `leaders` are the threads that start it. Each has an equal run of the positions.
        """
        threads = leaders.repeat(len(positions) // len(leaders))
        self.read(pc, threads, positions, width, by_warp=True)
        cells = self.cells(positions, width)
        if np.count_nonzero(unfenced := self.unfenced[cells]):
            i, j = np.argwhere(unfenced.T)[0]
            raise Fault(
                threads[i],
                f"missing proxy fence: it reads {self.place(cells[j, i])} through the async proxy, after the ordinary "
                f"store of {self.site(self.write_pc[cells[j, i]])}. Put fence_async_proxy() after the store",
            )
        self.hold(self.read_stamp.reshape(-1), cells * self.warps + self.in_block[threads // WARP], leaders, groups)

    def hold(self, stamps: np.ndarray, places: np.ndarray, threads: np.ndarray, groups: CommitGroups) -> None:
        """Each thread's equal share of the places is in flight, and is stamped when the thread has waited."""
        stamps[places] = IN_FLIGHT
        shares = places.reshape(len(places), len(threads), -1)

        def finish(done: np.ndarray) -> None:
            stamps[shares.compress(done, axis=1)] = self.now[threads[done, None] // WARP]

        groups.start(threads, finish)

    def fence_proxy(self, group: Group) -> None:
        """It covers the stores that the thread has made, and those that its warp has seen."""
        cells = np.flatnonzero(self.unfenced)
        covered = np.isin(self.writer[cells], group.ids)
        for warp in group.warps:
            in_block = cells * self.cell_bytes // self.pitch == warp // self.warps
            covered |= in_block & (self.write_stamp[cells] <= self.seen[warp, self.write_clock[cells]])
        self.unfenced[cells[covered]] = False

    # ---- Checks and reports

    def cells(self, positions: np.ndarray, width: int) -> np.ndarray:
        """[cells of an access, accesses]. NumPy is far faster with the long axis last."""
        return positions // self.cell_bytes + np.arange(width // self.cell_bytes)[:, None]

    def check_after_read(self, threads: np.ndarray, cells: np.ndarray) -> None:
        unseen = self.read_stamp.take(cells, axis=0) > self.seen[:, : self.warps].take(threads // WARP, axis=0)
        if not np.count_nonzero(unseen):
            return
        unseen &= self.reader.take(cells, axis=0) != threads[:, None]
        if not np.count_nonzero(unseen):
            return
        j, i, warp = _worst(unseen, np.arange(self.warps) != threads[:, None] // WARP % self.warps)
        thread, cell = threads[i], cells[j, i]
        if self.read_stamp[cell, warp] == IN_FLIGHT:
            raise Fault(
                thread,
                f"missing wait: it writes {self.place(cell)} while {self.site(self.read_pc[cell, warp])} may still be "
                "reading it. The warp that started that read must wait for it first",
            )
        raise self.race(thread, "writes", cell, warp, "read", self.read_pc[cell, warp])

    def check_after_write(self, threads: np.ndarray, cells: np.ndarray, verb: str, by_warp: bool) -> None:
        stamps = self.write_stamp.take(cells)
        unseen = stamps > self.seen.take(threads // WARP * self.seen.shape[1] + self.write_clock.take(cells))
        if not np.count_nonzero(unseen):
            return
        writers = self.writer.take(cells)
        if not by_warp:
            unseen &= (writers != threads) | (stamps >= IN_FLIGHT)
        if verb == "writes":
            unseen &= stamps != NEVER_WRITTEN
        if not np.count_nonzero(unseen):
            return
        j, i = _worst(unseen, writers // WARP != threads // WARP)
        thread, cell = threads[i], cells[j, i]
        if stamps[j, i] == NEVER_WRITTEN:
            raise Fault(thread, f"unwritten memory: it reads {self.place(cell)}, which nothing has written")
        if stamps[j, i] == IN_FLIGHT:
            raise Fault(
                thread,
                f"missing wait: it {verb} {self.place(cell)} while the cp.async of "
                f"{self.site(self.write_pc[cell])} may be in flight. The thread that copies must commit and "
                "wait first, and any other thread also needs a barrier after that",
            )
        if self.write_clock[cell] >= self.warps:
            raise Fault(
                thread,
                f"missing wait: it {verb} {self.place(cell)} while the TMA copy of {self.site(self.write_pc[cell])} "
                "may be in flight. Wait for that phase of the copy's mbarrier first",
            )
        raise self.race(thread, verb, cell, writers[j, i] // WARP % self.warps, "wrote", self.write_pc[cell])

    def race(self, thread: int, verb: str, cell: int, other_warp: int, other_verb: str, other_pc: int) -> Fault:
        same_warp = other_warp == thread // WARP % self.warps
        who, cure = ("another lane", "__syncwarp") if same_warp else (f"warp {other_warp}", "__syncthreads")
        advice = f"Put {cure}() between the two"
        if self.has_mbarriers and not same_warp:
            advice += ". If an mbarrier should order them, arrive there after the first and wait before the second"
        return Fault(
            thread,
            f"race: it {verb} {self.place(cell)}, which {who} {other_verb} at {self.site(other_pc)}, "
            f"with no barrier in between. {advice}",
        )

    def place(self, cell: int) -> str:
        return f"shared address {cell * self.cell_bytes % self.pitch}"


def _worst(hazards: np.ndarray, between_warps: np.ndarray) -> list[int]:
    """The index of the hazard to report: one between warps if there is any, since its cure covers the rest."""
    found = np.argwhere(hazards & between_warps if (hazards & between_warps).any() else hazards)
    return found[np.argmin(found[:, 1])].tolist()  # that of the first access
