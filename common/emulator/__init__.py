"""A PTX interpreter in NumPy: the same kernels, checked and counted, with no GPU.

`ptx` parses, `instructions` says what each opcode does, and `machine` runs many threads at once.
`memory` and `hazards` check every access, and `counters` counts them. Nothing here knows about time.

Code that runs for every instruction uses `np.count_nonzero(x)` for `x.any()`, which is slower on short arrays.
"""

from .counters import Counts
from .machine import Program
from .memory import Region

__all__ = ["Counts", "Program", "Region"]
