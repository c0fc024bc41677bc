"""Looking at processes, and running the command line."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
TOYS = ROOT / "tests" / "toys.py"


def processes():
    """(pid, parent, session, command line) of every process that has not ended."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent, _, session = (path / "stat").read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                yield int(path.name), int(parent), int(session), (path / "cmdline").read_bytes()


def descendants(root):
    """Python's resource tracker is left out: it lasts as long as the interpreter."""
    table = [(pid, parent) for pid, parent, _, command in processes() if b"resource_tracker" not in command]
    found = [root]
    for ancestor in found:
        found += [pid for pid, parent in table if parent == ancestor]
    return found[1:]


def in_session(leader):
    return [pid for pid, _, session, _ in processes() if session == leader]


def named_segments():
    return {name for name in os.listdir("/dev/shm") if name.startswith("psm_")}


def open_resources():
    """Descriptors, and shared mappings."""
    maps = Path("/proc/self/maps").read_text()
    return len(os.listdir("/proc/self/fd")), maps.count("/psm_") + maps.count("memfd:asyncrl")


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
    return value


def default_signals():
    """The suite itself may run under nohup, and a command would inherit that."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def launched(*args, module="asyncrl", **options):
    """A command in a session of its own, which must be empty soon after the command ends."""
    command = [sys.executable, *(["-m", module] if module else []), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, preexec_fn=default_signals, **pipes, **options) as process:
        try:
            yield process
            process.wait(30)
            wait_until(lambda: not in_session(process.pid), 3)
        finally:
            for pid in in_session(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, 9)


def command(*args, **options):
    with launched(*args, **options) as process:
        out, err = process.communicate(timeout=110)
    return subprocess.CompletedProcess(args, process.returncode, out, err)


def succeed(*args, **options):
    done = command(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_json(*args, **options):
    return json.loads(succeed(*args, "--json", **options))


def python(code, **options):
    return succeed("-c", textwrap.dedent(code), module=None, **options)


@cache
def has_gpu():
    """Asked in another process, since the question starts CUDA."""
    import torch

    return torch.backends.cuda.is_built() and "True" in python("import torch; print(torch.cuda.is_available())")
