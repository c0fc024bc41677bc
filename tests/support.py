"""Looking at processes, and running the command line."""

import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

ROOT = Path(__file__).parent.parent
TOYS = ROOT / "tests" / "toys.py"
# Importing torch takes longer than most commands do, so they are forked from a server that has imported it once.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["asyncrl.cli.launch", "torch._dynamo"])


def processes():
    """(pid, parent, session, command line) of every process that has not ended."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent, _, session = (path / "stat").read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                yield int(path.name), int(parent), int(session), (path / "cmdline").read_bytes()


def descendants(root):
    """Python's resource tracker and its fork server are left out, since they last as long as the interpreter."""
    table = [(pid, parent) for pid, parent, _, command in processes() if b"resource_tracker" not in command]
    found = [root]
    for ancestor in found:
        found += [pid for pid, parent in table if parent == ancestor]
    return [pid for pid in found[1:] if pid != forkserver._forkserver._forkserver_pid]


def in_session(leader):
    return [pid for pid, _, session, _ in processes() if session == leader]


def named_segments():
    return {name for name in os.listdir("/dev/shm") if name.startswith("psm_")}


def files_of_size(size):
    """(target, bytes reserved) of the open files that have this size. There must be one."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists() and link.stat().st_size == size]
    assert links
    return [(os.readlink(link), link.stat().st_blocks * 512) for link in links]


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


def _run_program(args, module, cwd, outputs):
    os.setsid()
    default_signals()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(cwd)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = [module, *args] if module else args
    if module:
        runpy.run_module(module, run_name="__main__")
    else:
        sys.path.insert(0, str(Path(args[0]).parent))
        runpy.run_path(args[0], run_name="__main__")


class Forked:
    """Runs a module or a script as `subprocess.Popen` would, but in a child of the fork server."""

    def __init__(self, args, module, cwd=None):
        self.files = [tempfile.NamedTemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        names = [file.name for file in self.files]
        self.process = SERVER.Process(target=_run_program, args=(args, module, cwd or os.getcwd(), names))
        self.process.start()
        self.pid = self.process.pid
        self.returncode = None

    def wait(self, timeout=None):
        wait_until(lambda: self.process.exitcode is not None, timeout or 30)
        self.returncode = self.process.exitcode

    def communicate(self, timeout):
        self.wait(timeout)
        return tuple(file.read() for file in self.files)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.wait()
        self.process.close()
        for file in self.files:
            file.close()


@contextmanager
def launched(*args, module="asyncrl", fresh=False, **options):
    """Runs a command in a session of its own, which must be empty soon after the command ends.

    Python's own `-c`, other modules and a `fresh` command get a new interpreter.
    """
    args = list(map(str, args))
    if fresh or args[0] == "-c" or module not in ("asyncrl", None):
        command = [sys.executable, *(["-m", module] if module else []), *args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, start_new_session=True, preexec_fn=default_signals, **pipes, **options)
    else:
        process = Forked(args, module, **options)
    with process:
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
