import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from support import descendants, has_gpu, named_segments, wait_until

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
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(autouse=True)
def nothing_left_behind():
    before = named_segments()
    yield
    assert descendants(os.getpid()) == []
    wait_until(lambda: named_segments() <= before, 2)  # a test in the other process may be making one


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and torch sees none"))
