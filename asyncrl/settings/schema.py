"""The settings that every algorithm shares, in the groups that the parts of a run receive."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from asyncrl.settings.fields import constant, fields_in, setting

Preset: TypeAlias = Literal[
    "auto", "vector", "continuous", "grid", "image", "atari", "atari-large", "paper", "cleanrl", "sb3"
]
FORMAT = 3  # of a checkpoint and its settings


@dataclass(frozen=True)
class RunConfig:
    algo: str = setting("ppo", "The algorithm is a built-in one's name, or your own class as `FILE.py:Class`.")
    model: str = setting("", "This factory, given as `FILE.py:name`, builds your own encoder.")
    preset: Preset = setting("auto", "The preset supplies the values that you do not give. `auto` goes by the spaces.")
    steps: int = setting(1_000_000, "The run ends with the rollout that brings it to this many agent actions.", 1)
    target_return: float | None = setting(
        None, "The run stops once the mean return of 100 episodes, or the rating against a pool, reaches this."
    )
    time_limit: float | None = setting(None, "The run stops this many seconds after its first step.", 0, above=True)
    seed: int = setting(0, "This seeds the network, the actions and the envs. It is random unless you give it.", 0)
    workers: int = setting(1, "This many processes step envs, by default one for each free core. 0 is serial.", 0, 1024)
    num_envs: int = setting(16, "This many envs feed the trainer of each rank, or each Hogwild worker.", 1, 1_000_000)
    rollout: int = setting(16, "Each env takes this many steps in a rollout.", 1, 100_000)
    native: bool = setting(True, "The native kernel runs the built-in networks on a CPU. If false, torch runs them.")
    pin: bool = setting(False, "Each worker is bound to one core, and each rank to its share of the cores.")
    max_restarts: int = setting(0, "The run replaces this many failed workers before it gives up.", 0)
    stall_limit: float = setting(300.0, "A worker that is stuck for this many seconds has failed.", 0, above=True)
    log_seconds: float = setting(0.5, "A row of metrics is logged every this many seconds.", 0)
    log_steps: int = setting(0, "If this is above 0, a row is logged at each multiple of this many steps instead.", 0)
    checkpoint_seconds: float = setting(30.0, "A checkpoint is written every this many seconds.", 0)
    checkpoint_steps: int = setting(
        0, "If this is above 0, a checkpoint `step-N.pt` is also kept soon after each multiple of this many steps.", 0
    )
    tensorboard: bool = setting(False, "The metrics are also written to `tensorboard/` in the run folder.")
    wandb: bool | str = setting(False, "The metrics also go to Weights & Biases, if this is true or a project's name.")
    eval_episodes: int = setting(
        0, "Episodes in each background evaluation, which logs `eval_return` and `eval_steps`.", 0, 100_000
    )
    stored_format: int = constant(FORMAT, "The mark of a run's settings in full, constants included.", FORMAT, FORMAT)


@dataclass(frozen=True)
class TrainerConfig:
    device: str = setting("auto", "The trainer runs on `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if it should pay.")
    learners: int = setting(
        1,
        "Above 1, this many CPU processes divide the envs and each batch, and all of them act and learn. Unless you "
        "give this or `workers`, a run takes the number that it expects to be fastest.",
        1,
        1024,
    )
    pace: Literal["auto", "together", "own"] = setting(
        "auto",
        "Whether the envs step `together`, or each at its `own` pace with a worker of its own. `auto` times them, and "
        "takes `own` where they would hold each other up.",
    )
    threads: int = setting(1, "A CPU trainer uses this many threads. More of them speed up a large network.", 1, 1024)
    bf16: bool = setting(False, "A CUDA trainer computes under bfloat16 autocast.")
    graphs: bool | Literal["auto"] = setting(
        "auto", "Acting and updates are replayed as CUDA graphs. `auto` does so unless they hold code of your own."
    )
    on_policy: bool = setting(False, "Each rollout's updates finish before the next rollout starts, so no policy lags.")


@dataclass(frozen=True)
class EnvConfig:
    env: str | tuple[str, ...] = setting("", "This is the env's name, or a list of names for several tasks.")
    env_digest: str = constant("", "A digest of an env that has no name, which shows whether a resume has another.")
    env_kwargs: Mapping[str, Any] = setting({}, "The env is built with these keyword arguments (`--env-arg`).")
    wrappers: tuple[str, ...] = setting((), "These wrap each env, the innermost first (`--wrapper module:Name`).")
    batched: bool = setting(False, "Each worker builds one vector env, by calling `factory(num_envs=k)`.")
    mask: str = setting(
        "", "The action mask's place: `obs:KEY`, `info:KEY`, `method:NAME` or `none`. One with a usual name is found."
    )
    max_items: int = setting(
        256, "The most items in an observation's Sequence, and bytes in a text with no limit. 0 leaves both out.", 0
    )
    ignore_keys: tuple[str, ...] = setting((), "Parts of the observation that are left out, with dots for nested keys.")
    adapt_env: bool = constant(
        True, "Whether masks and frame stacks are searched for, and a batched Atari id takes the Atari settings."
    )
    info_last: tuple[str, ...] = setting((), "Each of these `info` keys logs its last value in an episode.")
    info_sum: tuple[str, ...] = setting((), "Each of these `info` keys logs its sum over an episode.")
    teams: Mapping[str, Any] | tuple[str, ...] = setting(
        (), "Each of these agents or groups, as in `player_0,player_1`, has its own policy. A dict names the teams too."
    )
    players: Mapping[str, Any] = setting(
        {}, "Each of these teams does not learn, and is played by `random`, a run, or `FILE.py:function` (`--player`)."
    )
    pool: int = setting(0, "If this is above 0, a two-sided game is also played against this many snapshots.", 0, 100)
    pool_share: float = setting(0.25, "This share of the games is played against the pool.", 0, 1, above=True)


@dataclass(frozen=True)
class AtariConfig:
    frame_size: int = setting(84, "Each frame is resized to a square with this many pixels a side.", 8, 160)
    frame_stack: int = setting(4, "An observation is a stack of this many frames.", 1, 16)
    life_loss: bool = setting(False, "The learner takes a lost life as an episode's end. Scores are still whole games.")
    fire_on_reset: bool = setting(False, "FIRE is pressed at the start of each episode, which some games wait for.")
    fixed_skip: int = constant(0, "The frames in a step, or 0 for the id's own.", 0)


@dataclass(frozen=True)
class NetworkConfig:
    hidden: tuple[int, ...] | Literal["auto"] = setting(
        (64, 64),
        "Widths of the actor's and the critic's hidden layers. `auto` is 64,64, or none after a lone CNN.",
        1,
        16_384,
    )
    activation: Literal["tanh", "relu"] = setting("tanh", "The hidden layers use `tanh` or `relu`.")
    layer_norm: bool = setting(False, "A LayerNorm comes before each activation.")
    convs: tuple[tuple[int, int, int], ...] = setting(
        ((16, 6, 3), (32, 4, 2)),
        "An image goes through these convolutions, each `(channels,kernel,stride)`.",
        1,
        16_384,
    )
    image_features: int | Literal["auto"] = setting(
        128, "Units of the dense layer after the convolutions. `auto` is 512, or 256 in a Dict or a Tuple.", 1, 16_384
    )
    channels: Literal["auto", "first", "last", "shorter"] = setting(
        "auto", "An image's channels are its `first` axis, its `last`, or the `shorter` one. `auto` goes by its shape."
    )
    all_images: bool = constant(True, "Stacks of colour frames, and grey frames that are not bytes, are images too.")
    strict_images: bool = constant(
        False, "Only bytes from 0 to 255 on three axes or more are an image, and its convolutions have no border."
    )
    typed_inputs: bool = constant(True, "A module of your own gets integers and bools as they are, and not as floats.")
    lstm: int = setting(0, "If this is above 0, the policy has an LSTM of this size, reset at each episode.", 0, 4096)
    critic_keys: tuple[str, ...] = setting(
        (), "Parts of the observation that only the critic sees, with dots for nested keys. Acting needs none of them."
    )
    action_std: float | Literal["auto"] = setting(
        1.0,
        "The first standard deviation of a Gaussian policy, where 1 is half the action's range. `auto` is 0.6, or "
        "1 / √(the number of actions) if that is less.",
        0,
        above=True,
    )
    normalize_obs: bool = setting(False, "Box observations are standardised by running statistics.")
    obs_limit: float = constant(10.0, "Standardised observations are clipped to ± this.", 0, 1e6, above=True)
    scale_one_hot: bool = constant(
        False, "The one-hot vector of a Discrete observation with n values is multiplied by min(√n, 10)."
    )
    pixel_floor: float = constant(
        0.1,
        "This is the variance floor of image normalisation. Each pixel is divided by "
        "sqrt(its variance + `pixel_floor` × the mean variance of all pixels).",
        0,
        1000,
    )


@dataclass(frozen=True)
class RewardConfig:
    gamma: float = setting(0.99, "This is the discount factor.", 0, 1)
    normalize_returns: bool = setting(
        False, "Rewards are divided by the root mean square of the discounted return, and then clipped to ±10."
    )
    clip_rewards: bool = setting(False, "Rewards are clipped to ±1 for learning. Reported returns are not clipped.")


@dataclass(frozen=True)
class OptimizerConfig:
    optimizer: Literal["rmsprop", "adam", "soap"] = setting(
        "rmsprop", "The optimizer is `rmsprop`, `adam` or `soap`. A SOAP update takes longer and learns more."
    )
    lr: float = setting(1e-3, "This is the learning rate. Hogwild's presets lower it as workers are added.", 0, 10)
    lr_decay: bool | int | tuple[bool, int] = setting(
        False,
        "The learning rate's schedule. With `true` it falls linearly to 0 at the end of the run. With a number N it is "
        "divided by 1 + the steps so far / N. `True,N` does both.",
        2,
    )
    eps: float = setting(
        1e-10, "RMSProp adds this epsilon inside its square root; Adam and SOAP add it outside.", 1e-30
    )
    bias_correction: bool = constant(True, "RMSProp corrects its mean square for having started at 0, as Adam does.")
    soap_outputs: int = constant(
        512, "SOAP rotates a layer's outputs, as well as its inputs, only if it has at most this many.", 0, 512
    )
    weight_decay: float = setting(0.0, "This is decoupled weight decay, as in AdamW. It spares biases.", 0, 10)
    max_norm: float = setting(0.5, "The gradient is clipped to this norm.", 0, above=True)


@dataclass(frozen=True)
class ReplayConfig:
    replay_size: int = setting(100_000, "The replay memory holds this many transitions.", 1)
    replay_start: int = setting(1_000, "Learning starts once this many steps have been collected.", 1)
    replay_ratio: float = setting(8.0, "This many transitions are sampled for each env step.", 0, 10_000, above=True)
    batch_size: int = setting(128, "An update learns from this many transitions.", 1, 1_000_000)
    n_step: int = setting(3, "A target sums this many rewards before it bootstraps.", 1, 1000)
    burn_in: float = constant(0.5, "The steps that renew a replayed sequence's state, as a share of its length.", 0, 10)
    priority_alpha: float = setting(0.0, "Sampling is proportional to priority to this power, so 0 is uniform.", 0, 1)
    priority_beta: float = constant(0.4, "The importance weights' exponent rises from this to 1 over the run.", 0, 1)
    save_replay: bool = setting(
        True, "Whether the run folder keeps the replay memory for a resume, however the run ends."
    )


GROUPS = RunConfig, TrainerConfig, EnvConfig, AtariConfig, NetworkConfig, RewardConfig, OptimizerConfig, ReplayConfig
SHARED = {name: field for config in GROUPS for name, field in fields_in(config).items()}
# The shape and the meaning of a checkpoint's weights depend on these, so a run that starts from it keeps them.
FIXED_BY_WEIGHTS = [
    *(key for key in fields_in(NetworkConfig) if key != "action_std"),
    "mask",
    "ignore_keys",
    "frame_size",
    "frame_stack",
]
# An error names what to do in place of each of these.
REMOVED = {
    "target_device": "Leave it out: a target network is on the trainer's device.",
    "zero_values": "Leave it out: the critic starts at 0 whenever there is a floor under rare actions.",
    "horizon": "Leave it out: the discount is always gamma.",
    "noise_limit": "Give action_std=auto, which is at most 1 / √(the number of actions), or a number.",
    "lr_halving_steps": "Give its number as lr_decay=N, or lr_decay=false for a steady learning rate.",
}
