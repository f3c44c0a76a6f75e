"""The bookkeeping that cp.async, TMA stores and wgmma share: start, commit as a group, and wait."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .group import Group


@dataclass
class _Operation:
    threads: np.ndarray
    group_number: np.ndarray
    running: np.ndarray
    finish: Callable[[np.ndarray], None]


class CommitGroups:
    """One kind of asynchronous operation. Each thread numbers its own groups."""

    def __init__(self, thread_count: int) -> None:
        self.committed = np.zeros(thread_count, np.int32)
        self.operations: list[_Operation] = []

    def start(self, threads: np.ndarray, finish: Callable[[np.ndarray], None]) -> None:
        """`finish` receives a mask over `threads`, each time that some of them have waited."""
        self.operations.append(_Operation(threads, self.committed[threads], np.ones(len(threads), bool), finish))

    def commit(self, group: Group) -> None:
        self.committed[group.index] += 1

    def wait(self, group: Group, pending: int) -> None:
        """Finish all but the newest `pending` groups. What is not yet committed is in no group."""
        finished_groups = np.zeros_like(self.committed)
        finished_groups[group.index] = self.committed[group.index] - pending
        for operation in self.operations:
            done = operation.running & (operation.group_number < finished_groups[operation.threads])
            if np.count_nonzero(done):
                operation.running ^= done
                operation.finish(done)
        self.operations = [operation for operation in self.operations if np.count_nonzero(operation.running)]
