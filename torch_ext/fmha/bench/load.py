"""Whether other work took cores from a measurement."""

import os
import time
from pathlib import Path

import torch


class OtherLoad:
    """Counts from its creation."""

    def __init__(self) -> None:
        self._start = self._read()

    def share(self) -> float:
        """Of the time of torch's threads, what other processes and a hypervisor took beyond spare cores."""
        wall, others = (now - then for now, then in zip(self._read(), self._start, strict=True))
        threads = torch.get_num_threads()
        spare = max(len(os.sched_getaffinity(0)) - threads, 0)
        return max(others / wall - spare, 0.0) / threads

    @staticmethod
    def _read() -> tuple[float, float]:
        """The wall clock, and the seconds for which our cores have been busy with anything else."""
        cores, ticks = {f"cpu{number}" for number in os.sched_getaffinity(0)}, 0
        for name, *fields in map(str.split, Path("/proc/stat").read_text().splitlines()):
            if name in cores:
                user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, fields[:8])
                ticks += user + nice + system + irq + softirq + steal
        return time.perf_counter(), ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
