"""The CPU and memory that other processes use."""

import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

MIB = 1 << 20


def cpu_seconds(*pids):
    """Of these processes and their descendants, living or not."""
    total = 0.0
    for parent in map(psutil.Process, pids):
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess, OSError):
                times = process.cpu_times()
                total += own_cpu_seconds(process.pid) + times.children_user + times.children_system
    return total


def own_cpu_seconds(pid):
    if sys.platform == "linux":
        # The id that clock_getcpuclockid(3) gives. It counts nanoseconds, and /proc only 10 ms.
        return time.clock_gettime(~pid << 3 | 2)
    return sum(psutil.Process(pid).cpu_times()[:2])


def settled_cpu_seconds(*pids):
    """Waits, for two seconds at most, for the work that these processes had put off."""
    pause, used = 0.05, cpu_seconds(*pids)
    for _ in range(40):
        time.sleep(pause)
        before, used = used, cpu_seconds(*pids)
        if used - before < pause / 10:
            break
    return used


def resident_mib(pid):
    return psutil.Process(pid).memory_info().rss / MIB


def peak_mib(pid):
    """Only Linux keeps the peak. Elsewhere this is the present size."""
    if sys.platform != "linux":
        return resident_mib(pid)
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
