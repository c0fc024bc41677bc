import gc
import os
import random
import secrets
import signal
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from support import descendants, has_gpu, named_segments, wait_until

# These files start no training. `make check` runs them.
QUICK = "api optimizer kernel layers losses nets replay returns resolve fused_ppo"

# No shrinking: examples start processes, so it would take minutes.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # A thread that spins takes the core of the other test process.


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory):
    """A run that names files leaves a record of them, which must not go into the real home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def own_working_folder(tmp_path_factory, monkeypatch):
    """The command line writes under `runs/` wherever it is started."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True)
def same_draws_every_time(request, monkeypatch):
    """A test that names no seed gets its own, so that it cannot pass by luck on one day and fail on another."""
    draws = random.Random(request.node.name)
    monkeypatch.setattr(secrets, "randbelow", draws.randrange)
    random.seed(seed := draws.getrandbits(32))
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@pytest.fixture(autouse=True)
def nothing_left_behind(request):
    before = named_segments()
    yield
    if request.node.get_closest_marker("quick"):
        return
    assert descendants(os.getpid()) == []
    wait_until(lambda: named_segments() <= before, 2)  # a test in the other process may be making one


@pytest.fixture(scope="module")
def one_thread():
    """With several threads a fused update is left to torch."""
    import torch  # It reads OMP_WAIT_POLICY as it loads.

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    gc.freeze()  # Everything is imported by now, and a collection need not walk through torch again.
    for item in items:
        if item.path.stem.removeprefix("test_") in QUICK.split():
            item.add_marker(pytest.mark.quick)
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and torch sees none"))


@pytest.fixture
def told(caplog):
    """What a run logs of itself, as `--verbose` would show it."""
    caplog.set_level("DEBUG", "asyncrl")
    return caplog
