"""The state of every mbarrier, and the ordering that each one carries from its arrivals to its waiters."""

import numpy as np

from .group import WARP, Fault
from .hazards import MOST_MBARRIERS, Hazards


class MBarriers:
    """Arrays are indexed by block and by number. A barrier gets its number when its address is first set up."""

    def __init__(self, hazards: Hazards, blocks: int) -> None:
        self.hazards = hazards
        self.addresses = np.empty(0, np.int64)
        self.arrivals, self.pending, self.bytes, self.phase = np.zeros((4, blocks, MOST_MBARRIERS), np.int32)
        # What the arrivals so far had seen, and what those of the phases that are over had seen.
        self.gathered, self.passed_on = np.zeros((2, blocks, MOST_MBARRIERS, hazards.seen.shape[1]), np.int32)

    def set_up(self, threads: np.ndarray, addresses: np.ndarray, arrivals: np.ndarray) -> None:
        self.hazards.has_mbarriers = True
        self.addresses = np.append(self.addresses, np.setdiff1d(addresses, self.addresses))
        if len(self.addresses) > MOST_MBARRIERS:
            raise Fault(threads[0], f"the emulator keeps track of {MOST_MBARRIERS} mbarriers a block, and no more")
        at = threads // self.hazards.threads, (addresses[:, None] == self.addresses).argmax(axis=1)
        self.arrivals[at] = self.pending[at] = arrivals
        self.bytes[at] = self.phase[at] = 0

    def arrive(self, threads: np.ndarray, addresses: np.ndarray, expected_bytes: np.ndarray) -> None:
        """An arrival speaks for its whole warp: all that the warp has done or seen is passed on."""
        blocks, numbers = self.find(threads, addresses)
        while len(threads):  # Arrivals at one barrier go one at a time, since any of them may end its phase.
            _, first = np.unique(blocks * MOST_MBARRIERS + numbers, return_index=True)
            at = blocks[first], numbers[first]
            if (spare := self.pending[at] == 0).any():
                raise Fault(threads[first][spare][0], "it arrives at an mbarrier that expects no more arrivals")
            self.gathered[at] = np.maximum(self.gathered[at], self.hazards.release(threads[first] // WARP))
            self.pending[at] -= 1
            self.bytes[at] += expected_bytes[first]
            self.end_phases()
            rest = np.delete(np.arange(len(threads)), first)
            threads, blocks, numbers, expected_bytes = threads[rest], blocks[rest], numbers[rest], expected_bytes[rest]

    def deliver(self, thread: np.ndarray, address: np.ndarray, count: int) -> tuple[int, int]:
        """A copy's bytes land. Returns the clock and the stamp that a reader must have seen."""
        (block,), (number,) = self.find(thread, address)
        stamp = self.phase[block, number] + 1
        self.bytes[block, number] -= count
        self.end_phases()
        return self.hazards.warps + int(number), int(stamp)

    def is_over(self, threads: np.ndarray, addresses: np.ndarray, parities: np.ndarray) -> np.ndarray:
        """Whether the phase of each parity has ended. A warp that finds so has seen what its arrivals had."""
        blocks, numbers = self.find(threads, addresses)
        over = self.phase[blocks, numbers] % 2 != parities
        _, first = np.unique((threads // WARP * MOST_MBARRIERS + numbers)[over], return_index=True)
        passed_on = self.passed_on[blocks[over][first], numbers[over][first]]
        np.maximum.at(self.hazards.seen, threads[over][first] // WARP, passed_on)
        return over

    def end_phases(self) -> None:
        at = np.nonzero((self.arrivals > 0) & (self.pending == 0) & (self.bytes == 0))
        self.phase[at] += 1
        self.pending[at] = self.arrivals[at]
        self.gathered[(*at, self.hazards.warps + at[1])] = self.phase[at]
        self.passed_on[at] = self.gathered[at]

    def find(self, threads: np.ndarray, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matches = addresses[:, None] == np.append(self.addresses, -1)
        blocks, numbers = threads // self.hazards.threads, matches.argmax(axis=1)
        if (unknown := ~matches.any(axis=1) | (self.arrivals[blocks, numbers] == 0)).any():
            raise Fault(threads[unknown][0], f"no mbarrier has been set up at shared address {addresses[unknown][0]}")
        return blocks, numbers
