"""The presets that give CleanRL's PPO and Stable-Baselines3's, with those libraries' defaults."""

from asyncrl.settings.presets import GAME, NATURE, Presets

SB3_BATCH_SIZE = 64
BOTH = {
    **NATURE,
    "hidden": "auto",
    "image_features": "auto",
    "strict_images": True,
    "on_policy": True,
    "eps": 1e-5,
    "lam": 0.95,
    "normalize_advantages": "minibatch",
}
LONG_ROLLOUTS = {"num_envs": 1, "rollout": 2048, "epochs": 10, "minibatches": 32, "lr": 3e-4, "entropy_weight": 0.0}

# A name such as "cleanrl/atari" goes on top of "cleanrl" for that kind of env, since CleanRL has a script for each.
LIBRARY_PRESETS: Presets = {
    "cleanrl": {
        **BOTH,
        "conventions": "cleanrl",
        "steps": 500_000,
        "num_envs": 4,
        "rollout": 128,
        "lr": 2.5e-4,
        "lr_decay": True,
        "entropy_weight": 0.01,
        "value_weight": 0.25,  # CleanRL halves the squared error, and then weights it by 0.5.
        "clip_value": 0.2,
    },
    "cleanrl/continuous": {**LONG_ROLLOUTS, "steps": 1_000_000, "normalize_obs": True, "normalize_returns": True},
    "cleanrl/atari": {**GAME, "hidden": (), "num_envs": 8, "clip": 0.1, "clip_value": 0.1},
    "sb3": {**BOTH, **LONG_ROLLOUTS, "conventions": "sb3", "typed_inputs": False},
    "sb3/atari": GAME,
}
