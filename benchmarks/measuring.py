"""Times whole processes, and reads their peak memory."""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

ZOO = [sys.executable, "-m", "zoo"]


@dataclass
class Cost:
    seconds: list[float]
    peak_bytes: int

    @property
    def median(self):
        return statistics.median(self.seconds)

    def __str__(self):
        spread = f" ({min(self.seconds):.2f} to {max(self.seconds):.2f})" if len(self.seconds) > 1 else ""
        return f"{self.median:.2f} s{spread}, {self.peak_bytes / 2**20:,.0f} MiB"


def measure(commands, rounds, before_each=lambda: None):
    """The commands take turns, so that a slow minute of the machine falls on all of them.

    Keep the calling process small: a child's peak memory starts from its parent's.
    """
    costs = {name: Cost([], 0) for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            before_each()
            started = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            costs[name].seconds.append(time.perf_counter() - started)
            costs[name].peak_bytes = max(costs[name].peak_bytes, usage.ru_maxrss * 1024)
            if status:
                sys.exit(f"{name} failed: {command}")
    return costs
