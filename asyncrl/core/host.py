"""What the operating system says about cores, memory and processes."""

import math
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PROC = Path("/proc")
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
    """Returns "" if the file cannot be read, since a sandbox may leave out any part of /proc and /sys."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def cpu_count() -> int:
    """The cores that this process can keep busy: its affinity, capped by the cgroup quota."""
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota())))


def bind(index: int, shares: int | None = None) -> None:
    """Keeps this process on one of `shares` equal parts of its cores; by default, on one core."""
    cores = sorted(os.sched_getaffinity(0))
    shares = min(shares or len(cores), len(cores))
    index %= shares
    os.sched_setaffinity(0, cores[index * len(cores) // shares : (index + 1) * len(cores) // shares])


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = PROC / "self/cgroup") -> float:
    """The tightest quota, in cores, of this process's cgroup (v1 or v2) and its ancestors."""
    quotas = [math.inf]
    for line in read_text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (group, *group.parents):
            with suppress(ValueError):
                quota, period = " ".join(read_text(root / controllers / level / name) for name in files).split()
                if quota not in ("max", "-1"):
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def free_memory() -> int:
    """Returns the free bytes. Where the kernel gives no estimate, all memory counts, so nothing is wrongly refused."""
    if available := read_text(PROC / "meminfo").partition("MemAvailable:")[2]:
        return int(available.split()[0]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_shared_memory() -> int:
    """Returns the bytes free in /dev/shm, capped by free memory, since it is often declared larger than that."""
    if not os.access(SHM, os.W_OK):  # segments then lie outside it
        return free_memory()
    disk = os.statvfs(SHM)
    return min(disk.f_bavail * disk.f_frsize, free_memory()) if disk.f_blocks else free_memory()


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
    """Says whether a signal or a debugger has stopped the process."""
    return _stat(pid)[:1] in (["T"], ["t"])


def children() -> list[int]:
    parent = [str(os.getpid())]
    pids = [int(path.name) for path in PROC.glob("[0-9]*")]
    return [pid for pid in pids if _stat(pid)[1:2] == parent]


def readable_size(nbytes: float) -> str:
    unit = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**unit:,.1f} {('bytes', 'kB', 'MB', 'GB', 'TB')[unit]}".replace(".0 ", " ")
