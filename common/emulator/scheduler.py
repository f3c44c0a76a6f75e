"""Which threads run next. Every thread has its own program counter (pc).

Threads at the same pc run together. Taking the lowest pc first makes branches meet again; taking
the highest is as legal, and a correct kernel gives the same result either way.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .group import WARP, Fault, Group, lane_masks

MOST_IDLE_POLLS = 2_000


@dataclass
class Waiter:
    """Threads that are stalled at a barrier."""

    pc: int
    group: Group
    barrier: int
    expected: int | None
    """How many threads complete the barrier. None means all of the block that have not exited."""
    on_release: Callable[[Group, np.ndarray], None]
    """Receives its threads that go on, and a [blocks, threads] mask of all that do."""
    only_arrives: bool = False
    """The threads count toward the barrier, and have already gone on."""


class Scheduler:
    def __init__(self, alive: np.ndarray, reverse: bool) -> None:
        self.alive = alive  # [blocks, threads]
        self.choose = max if reverse else min
        self.ready = {0: Group(np.flatnonzero(alive))}
        self.gathering: dict[int, Group] = {}  # at a collective, until the rest of the warp comes
        self.waiters: list[Waiter] = []
        self.polling: dict[int, Group] = {}  # until nothing else can run
        self.idle_polls = 0  # rounds of polling since memory last changed

    def pop(self) -> tuple[int, Group] | None:
        """The next threads to run and their pc, or None if no thread can run."""
        if not self.ready and self.idle_polls < MOST_IDLE_POLLS:
            self.ready, self.polling = self.polling, {}
            self.idle_polls += 1
        if not self.ready:
            return None
        pc = self.choose(self.ready)
        return pc, self.ready.pop(pc)

    def resume(self, pc: int, group: Group | None) -> None:
        if group:
            self.ready[pc] = group | self.ready[pc] if pc in self.ready else group

    def resume_last(self, pc: int, group: Group) -> None:
        """For a loop that polls memory: let every other thread run first."""
        self.polling[pc] = group | self.polling.get(pc)

    def stalled(self) -> list[tuple[int, Group]]:
        return [
            *self.gathering.items(),
            *((w.pc, w.group) for w in self.waiters if not w.only_arrives),
            *self.polling.items(),
        ]

    def exit(self, group: Group) -> None:
        """Threads that have exited are no longer waited for."""
        self.alive.reshape(-1)[group.ids] = False
        while self.gathering:
            self.resume(*self.gathering.popitem())
        self.release_barriers()

    def gather(self, pc: int, group: Group, members: Callable[[Group], np.ndarray]) -> Group | None:
        """Stall threads at a collective until all the lanes in their `members` mask are there."""
        group |= self.gathering.pop(pc, None)
        if group.is_whole_warps:
            return group
        absent = lane_masks(np.flatnonzero(self.alive), self.alive.size) & ~lane_masks(group.ids, self.alive.size)
        complete, incomplete = group.split(absent[group.ids // WARP] & members(group) == 0)
        if incomplete:
            self.gathering[pc] = incomplete
        return complete

    def wait(self, waiter: Waiter) -> None:
        if waiter.expected is not None and waiter.expected % WARP:
            raise Fault(waiter.group.ids[0], "a barrier's thread count must be a multiple of 32")
        for earlier in self.waiters:
            if (
                earlier.only_arrives
                and earlier.barrier == waiter.barrier
                and len(twice := np.intersect1d(earlier.group.ids, waiter.group.ids))
            ):
                raise Fault(
                    twice[0], f"it comes to barrier {waiter.barrier} again before its last arrival there has been met"
                )
        self.waiters.append(waiter)
        self.release_barriers()

    def release_barriers(self) -> None:
        for barrier, expected in {(waiter.barrier, waiter.expected) for waiter in self.waiters}:
            here = [waiter for waiter in self.waiters if waiter.barrier == barrier]
            arrived = np.zeros_like(self.alive)
            for waiter in here:
                arrived.reshape(-1)[waiter.group.ids] = True
            complete = arrived.sum(axis=1) >= (expected or self.alive.sum(axis=1))
            released = arrived & complete[:, None]
            for waiter in here:
                going, staying = waiter.group.split(released.reshape(-1)[waiter.group.ids])
                if going and not waiter.only_arrives:
                    waiter.on_release(going, released)
                    self.resume(waiter.pc + 1, going)
                if staying:
                    waiter.group = staying
                else:
                    self.waiters = [other for other in self.waiters if other is not waiter]
