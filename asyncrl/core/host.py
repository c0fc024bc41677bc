"""What the operating system says about cores, memory and processes."""

import math
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
SHM = Path("/dev/shm")
# Terminals and schedulers send these to a whole process group. The parent acts on them, and its helpers wait for it.
GROUP_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A process started in this block begins with SIGTERM and GROUP_SIGNALS blocked."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, *GROUP_SIGNALS])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def read_text(path: Path) -> str:
    """Return "" if the file cannot be read, since a sandbox may leave out any part of /proc and /sys."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def cpu_count() -> int:
    """The cores that this process can keep busy: its affinity, capped by the cgroup quota."""
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota())))


def bind(index: int, shares: int | None = None) -> None:
    """Keep this process on one of `shares` equal parts of its cores; by default, on one core."""
    cores = sorted(os.sched_getaffinity(0))
    shares = min(shares or len(cores), len(cores))
    index %= shares
    os.sched_setaffinity(0, cores[index * len(cores) // shares : (index + 1) * len(cores) // shares])


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[tuple[Path, bool]]:
    """Yield the folders of this process's cgroup and of its ancestors, each with whether it is of version 1."""
    for line in read_text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from ((root / controllers / level, bool(controllers)) for level in (group, *group.parents))


def cpu_quota(root: Path = CGROUPS, membership: Path = PROC / "self/cgroup") -> float:
    """The tightest quota, in cores, of this process's cgroup (v1 or v2) and its ancestors."""
    quotas = [math.inf]
    for folder, is_v1 in _cgroups("cpu", root, membership):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with suppress(ValueError):
            quota, period = " ".join(read_text(folder / name) for name in files).split()
            if quota not in ("max", "-1"):
                quotas.append(int(quota) / int(period))
    return min(quotas)


def _figure(path: Path, name: str) -> int | None:
    """Return the number that follows `name` in a file with a name and a number on each line."""
    rows = map(str.split, read_text(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), None)


def free_memory(root: Path = CGROUPS, membership: Path = PROC / "self/cgroup") -> int:
    """Return the bytes that are free on the machine, and within the limits of this process's cgroup and its ancestors.

    Where the kernel gives no estimate, all memory counts, so nothing is wrongly refused.
    """
    available = _figure(PROC / "meminfo", "MemAvailable:")
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if available is None else available * 1024
    for folder, is_v1 in _cgroups("memory", root, membership):
        files = ["memory.limit_in_bytes", "memory.usage_in_bytes"] if is_v1 else ["memory.max", "memory.current"]
        limit, used = (read_text(folder / name).strip() for name in files)
        if limit.isdecimal():
            # Cached files count as used, but the kernel drops them before it kills anything.
            lists = ["total_active_file", "total_inactive_file"] if is_v1 else ["active_file", "inactive_file"]
            cached = sum(_figure(folder / "memory.stat", name) or 0 for name in lists)
            free = min(free, int(limit) - max(int(used or 0) - cached, 0))
    return max(free, 0)


def fits_in_dev_shm(nbytes: int) -> bool:
    try:
        disk = os.statvfs(SHM)
    except OSError:
        return False
    return not disk.f_blocks or nbytes <= disk.f_bavail * disk.f_frsize  # With no blocks it has no limit.


def _proc_is_ours() -> bool:
    """False if /proc is missing, or numbers the processes of another namespace."""
    try:
        return os.readlink(PROC / "self") == str(os.getpid())
    except OSError:
        return False


def _stat(pid: int) -> list[str]:
    """The state, the parent and the other fields that follow the command's name; nothing if /proc does not say."""
    return read_text(PROC / f"{pid}/stat").rpartition(")")[2].split() if _proc_is_ours() else []


def alive(pid: int) -> bool:
    if _stat(pid)[:1] in (["Z"], ["X"]):
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def stopped(pid: int) -> bool:
    """Say whether a signal or a debugger has stopped the process."""
    return _stat(pid)[:1] in (["T"], ["t"])


def children() -> list[int]:
    parent = [str(os.getpid())]
    pids = [int(path.name) for path in PROC.glob("[0-9]*")]
    return [pid for pid in pids if _stat(pid)[1:2] == parent]


def readable_size(nbytes: float) -> str:
    unit = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**unit:,.1f} {('bytes', 'kB', 'MB', 'GB', 'TB')[unit]}".replace(".0 ", " ")
