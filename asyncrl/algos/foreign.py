"""What CleanRL's and Stable-Baselines3's settings are called here. The table in docs/settings.md comes from this."""

from collections.abc import Collection, Iterable

# Each row has CleanRL's names, Stable-Baselines3's, ours, and how to convert a value.
NAMES = [
    ("total_timesteps", "total_timesteps", "steps", ""),
    ("env_id", "", "env", ""),
    ("cuda", "", "device", "It is `cpu`, `cuda` or `auto`."),
    (
        "learning_rate",
        "learning_rate",
        "lr",
        "A schedule's function gets the share of the run that is done, and not what remains.",
    ),
    ("policy_lr q_lr", "", "lr", "The actor and the critics have the same rate."),
    ("anneal_lr", "", "lr_decay", ""),
    ("max_grad_norm", "max_grad_norm", "max_norm", ""),
    ("", "optimizer_class use_rms_prop", "optimizer", "It is `adam`, `rmsprop` or `soap`."),
    ("", "n_envs", "num_envs", ""),
    ("num_steps", "n_steps", "rollout", "The `n_steps` of DQN and SAC is `n_step`."),
    ("update_epochs", "n_epochs", "epochs", ""),
    ("num_minibatches", "", "minibatches", ""),
    ("minibatch_size", "batch_size", "minibatches", "For PPO, it is `num_envs` × `rollout` / that size."),
    ("gae_lambda q_lambda", "gae_lambda", "lam", ""),
    ("clip_coef", "clip_range", "clip", ""),
    ("clip_vloss", "clip_range_vf", "clip_value", "It is the range, which in CleanRL equals `clip`. 0 turns it off."),
    ("norm_adv", "normalize_advantage", "normalize_advantages", "Their true is `minibatch` for PPO."),
    ("ent_coef", "ent_coef", "entropy_weight", "SAC's is `temperature`, which is learnt from that start."),
    ("vf_coef", "vf_coef", "value_weight", "Halve CleanRL's, since it halves the squared error."),
    (
        "",
        "net_arch policy_kwargs",
        "hidden",
        "It lists the layers' widths, as in `64,64`. The critic's may be in `critic_hidden`.",
    ),
    ("", "activation_fn", "activation", "It is a name, such as `relu`."),
    ("", "log_std_init", "action_std", "It is exp(`log_std_init`)."),
    ("", "features_extractor_class", "model", "It is a function from the observation space to a module."),
    ("", "lstm_hidden_size", "lstm", ""),
    ("", "norm_obs normalize", "normalize_obs", "The zoo's `normalize` also means `normalize_returns=true`."),
    ("", "norm_reward", "normalize_returns", ""),
    ("buffer_size", "buffer_size", "replay_size", ""),
    ("learning_starts", "learning_starts", "replay_start", ""),
    (
        "train_frequency",
        "train_freq gradient_steps",
        "replay_ratio",
        "It is `batch_size` × `gradient_steps` / (`train_freq` × `num_envs`).",
    ),
    ("target_network_frequency", "target_update_interval", "target_steps", "It counts env steps, for DQN."),
    ("end_e", "exploration_final_eps", "epsilon", ""),
    ("exploration_fraction", "exploration_fraction", "epsilon_steps", "It is that fraction × `steps`."),
    ("alpha", "", "temperature", "It is learnt from that start."),
    ("", "target_entropy", "target_entropy", "A number means the same. Their `auto` is −1 for each action dimension."),
    ("track wandb_project_name", "", "wandb", "It is true, or the project's name."),
    ("", "tensorboard_log", "tensorboard", "It is true or false, and the logs go into the run folder."),
]


def translation(name: object) -> str:
    """Return the end of a message that gives our name for another library's, or "" if it is no such name."""
    for cleanrl, sb3, ours, conversion in NAMES:
        libraries = {"CleanRL": cleanrl, "Stable-Baselines3": sb3}
        if owners := [library for library, names in libraries.items() if str(name).replace("-", "_") in names.split()]:
            return f". The {name} of {' and '.join(owners)} is `{ours}` here. {conversion}".rstrip()
    return ""


def refuse_foreign(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known and (text := translation(name)):
            raise ValueError(f"unknown setting {name!r}{text}")
