"""What the operating system says about cores, memory and processes."""

import math
import os
from contextlib import suppress
from pathlib import Path


def cpu_count() -> int:
    """The cores that this process can keep busy: its affinity, capped by the cgroup quota."""
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota())))


def bind(index: int, shares: int | None = None) -> None:
    """Keeps this process on one of `shares` equal parts of its cores; by default, on one core."""
    cores = sorted(os.sched_getaffinity(0))
    shares = min(shares or len(cores), len(cores))
    index %= shares
    os.sched_setaffinity(0, cores[index * len(cores) // shares : (index + 1) * len(cores) // shares])


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest quota, in cores, of this process's cgroup (v1 or v2) and its ancestors."""
    quotas = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (group, *group.parents):
            with suppress(OSError):
                quota, period = " ".join((root / controllers / level / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def free_memory() -> int:
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024


def free_shared_memory() -> int:
    """Bytes. /dev/shm is often declared larger than the memory behind it."""
    disk = os.statvfs("/dev/shm")
    return min(disk.f_bavail * disk.f_frsize, free_memory()) if disk.f_blocks else free_memory()


def _stat(pid: int) -> list[bytes]:
    """The state, the parent and the other fields that follow the command's name; nothing if there is no such pid."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def alive(pid: int) -> bool:
    return _stat(pid)[:1] not in ([], [b"Z"], [b"X"])


def children() -> list[int]:
    parent = [str(os.getpid()).encode()]
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and _stat(int(name))[1:2] == parent]


def readable_size(nbytes: float) -> str:
    unit = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**unit:,.1f} {('bytes', 'kB', 'MB', 'GB', 'TB')[unit]}".replace(".0 ", " ")
