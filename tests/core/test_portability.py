"""What an interpreter, a compiler, a kernel or a sandbox may lack. `make dist-check` tries the real ones."""

import errno
import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from support import ROOT, files_of_size

from asyncrl.core import host
from asyncrl.core.shared.segment import Segment

# Every part of the core, with a worker that only SIGKILL ends.
USE_THE_CORE = """
import signal, time, asyncrl
from asyncrl.core.shared.segment import Segment

def produce(rank, ring, store):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    writer = ring.writer()
    time.sleep(0.25)  # long enough for the consumer to ask whether this process lives
    writer.put({"x": store.pull()[1]["x"]})
    time.sleep(100)

Segment("the test", anonymous=True).grow(100)
ring, store = asyncrl.Ring({"x": ((), int)}), asyncrl.Store({"x": 7})
with asyncrl.Workers(produce, args=(ring, store), start=start):
    print(ring.get(timeout=20)["x"])
"""


def use_the_core(setup, *wrapper):
    code = f"import asyncrl.core.processes.template as t; t.GRACE_SECONDS = 0.05\n{USE_THE_CORE}"
    command = [*wrapper, sys.executable, "-c", textwrap.dedent(setup) + "\n" + code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "7\n", "")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_core_runs_on_a_python_built_without_the_optional_parts(start):
    use_the_core(f"""
        import os, sys
        for name in ("memfd_create", "pidfd_open", "eventfd"):
            vars(os).pop(name, None)
        sys.modules.update(_ctypes=None, _posixshmem=None)
        start = {start!r}
    """)


def test_no_module_uses_a_call_that_some_builds_of_python_lack():
    optional = re.compile(r"\b(os|signal)\.(memfd_create|pidfd_\w+|eventfd\w*|timerfd\w*|getrandom|copy_file_range)\(")
    sources = [*(ROOT / "asyncrl").rglob("*.py"), *(ROOT / "asyncrl").rglob("*.pyx")]
    assert sources
    assert [path.name for path in sources if optional.search(path.read_text())] == []


@pytest.mark.parametrize("mount", ["mount -t tmpfs none /proc", "mount -t tmpfs -o ro none /dev/shm"])
def test_the_core_runs_without_proc_and_without_dev_shm(mount):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "sh", "-c", mount]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    use_the_core("start = 'fork'", "unshare", "-rm", "sh", "-c", f'{mount} && exec "$@"', "sh")


def test_a_proc_of_another_namespace_or_an_old_kernel_misleads_nobody(tmp_path, monkeypatch):
    (tmp_path / "self").symlink_to(str(os.getpid() + 1))
    (tmp_path / "meminfo").write_text("MemTotal: 1 kB\n")
    (tmp_path / str(os.getpid())).mkdir()
    (tmp_path / f"{os.getpid()}/stat").write_text(f"1 (other) Z {os.getpid()}")
    monkeypatch.setattr(host, "PROC", tmp_path)
    assert host.alive(os.getpid())
    assert host.children() == []
    assert host.free_memory() > 1 << 26


def test_pages_are_reserved_and_data_kept_where_there_is_no_fallocate(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    segment = Segment("the test")
    segment.grow(10)[:] = 1
    assert np.flatnonzero(segment.grow(3 << 20)).tolist() == list(range(10))
    assert all(reserved >= 3 << 20 for _, reserved in files_of_size(3 << 20))


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.libc_ver()[0] != "glibc", reason="needs target_clones")
@pytest.mark.parametrize("pretence", ["-D__GNUC__=11", "-D__clang__=1"])
def test_an_older_compiler_gets_only_the_clones_that_it_can_dispatch(pretence):
    source = '#include "asyncrl/core/native.h"\nVECTORISED'
    command = ["cc", "-E", "-w", "-x", "c", f"-I{ROOT}", pretence, "-"]
    expansion = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    assert re.findall(r'"(.*?)"', expansion.split("target_clones")[-1]) == ["avx2", "default"]


def test_only_native_h_names_a_level_of_x86_64():
    """GCC 11 can neither clone for such a level nor ask the processor about it."""
    sources = [*(ROOT / "asyncrl").rglob("*.h"), *(ROOT / "asyncrl").rglob("*.pyx")]
    assert [path.name for path in sources if re.search(r'"(arch=)?x86-64-v', path.read_text())] == ["native.h"]
