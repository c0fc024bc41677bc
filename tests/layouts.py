"""The settings that give each layout, for the tests that every one of them must pass."""

import pytest

SMALL = {"num_envs": 5, "rollout": 8, "hidden": 8, "epochs": 1, "minibatches": 2, "log_seconds": 0}
LAYOUTS = {
    "serial": {"algo": "ppo", "workers": 0},
    "trainer": {"algo": "ppo", "workers": 2},
    "learners": {"algo": "ppo", "learners": 2},
    "hogwild": {"algo": "a3c", "workers": 2},
}


def over_layouts(*left_out):
    """Parametrizes a test by `layout`, which holds the settings of a small run."""
    names = [name for name in LAYOUTS if name not in left_out]
    return pytest.mark.parametrize("layout", [SMALL | LAYOUTS[name] for name in names], ids=names)


def flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]
