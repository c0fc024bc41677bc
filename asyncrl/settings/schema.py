"""The settings that every algorithm shares, in the groups that the parts of a run receive."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from asyncrl.settings.fields import constant, fields_in, setting
from asyncrl.settings.schedules import schedule_of

Preset: TypeAlias = Literal[
    "auto", "vector", "continuous", "grid", "image", "atari", "atari-large", "paper", "cleanrl", "sb3"
]
ARGUMENTS = ("env_kwargs", "eval_env_kwargs", "wrapper_kwargs")  # These hold values of the user's, of any type.
FORMAT = 3  # of a checkpoint and its settings


@dataclass(frozen=True)
class RunConfig:
    algo: str = setting("ppo", "A built-in algorithm's name, or your own class as `FILE.py:Class`.")
    model: str = setting("", "Factory of your own encoder, as `FILE.py:name`.")
    preset: Preset = setting("auto", "Source of the values that you do not give. `auto` goes by the env's spaces.")
    steps: int = setting(1_000_000, "Agent actions in all. The run ends with the rollout that reaches them.", 1)
    target_return: float | None = setting(
        None,
        "Mean return of 100 episodes, or rating against a pool, at which the run stops. With no `steps` and no "
        "`time_limit`, the default is the `reward_threshold` of an id that has no arguments or wrappers.",
    )
    default_target: bool = constant(False, "Whether `target_return` is the env's own threshold.")
    time_limit: float | None = setting(None, "Seconds from the first step after which the run stops.", 0, above=True)
    seed: int = setting(0, "Seed of the network, the actions and the envs. It is random unless you give it.", 0)
    workers: int = setting(1, "Processes that step envs, by default one for each free core. 0 is serial.", 0, 1024)
    num_envs: int = setting(16, "Envs of each rank, or of each Hogwild worker.", 1, 1_000_000)
    rollout: int = setting(16, "Steps of each env in a rollout.", 1, 100_000)
    native: bool = setting(True, "Whether the native kernel, and not torch, runs the built-in networks on a CPU.")
    pin: bool = setting(False, "Whether each worker is bound to one core, and each rank to its share of the cores.")
    max_restarts: int = setting(0, "Failed workers that the run replaces before it gives up.", 0)
    stall_limit: float = setting(300.0, "Seconds after which a worker that is stuck has failed.", 0, above=True)
    log_seconds: float = setting(0.5, "Seconds between two rows of metrics.", 0)
    log_steps: int = setting(0, "Steps between two rows of metrics. Above 0, it replaces `log_seconds`.", 0)
    checkpoint_seconds: float = setting(30.0, "Seconds between two checkpoints.", 0)
    checkpoint_steps: int = setting(0, "Steps between two further checkpoints, kept as `step-N.pt`. 0 keeps none.", 0)
    tensorboard: bool = setting(False, "Whether the metrics also go to `tensorboard/` in the run folder.")
    wandb: bool | str = setting(False, "Whether the metrics also go to Weights & Biases, or the project's name there.")
    eval_episodes: int = setting(
        0,
        "Episodes in each background evaluation, which logs `eval_return`. With an env of its own, 0 means 20.",
        0,
        100_000,
    )
    eval_env: str = setting("", "Env of the background evaluation, in place of the run's. `best.pt` then goes by it.")
    eval_env_kwargs: Mapping[str, Any] = setting(
        {}, "Arguments of that env, on top of the run's own if it is the same. `best.pt` then goes by it too."
    )
    stored_format: int = constant(FORMAT, "The mark of a run's settings in full, constants included.", FORMAT, FORMAT)


@dataclass(frozen=True)
class TrainerConfig:
    device: str = setting(
        "auto", "The trainer's device: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if it should pay."
    )
    learners: int = setting(
        1,
        "CPU processes that divide the envs and each batch, and all act and learn. Unless you give this or `workers`, "
        "a run takes the number that it expects to be fastest.",
        1,
        1024,
    )
    pace: Literal["auto", "together", "own"] = setting(
        "auto",
        "Whether the envs step `together`, or each at its `own` pace with a worker of its own. `auto` times them, and "
        "takes `own` where they would hold each other up.",
    )
    threads: int = setting(1, "Threads of a CPU trainer. More of them speed up a large network.", 1, 1024)
    bf16: bool = setting(False, "Whether a CUDA trainer computes under bfloat16 autocast.")
    graphs: bool | Literal["auto"] = setting(
        "auto", "Whether acting and updates are replayed as CUDA graphs. `auto` does so unless they hold your own code."
    )
    on_policy: bool = setting(False, "Whether a rollout's updates finish before the next starts, so no policy lags.")


@dataclass(frozen=True)
class EnvConfig:
    env: str | tuple[str, ...] = setting("", "The env's name, or a list of names for several tasks.")
    env_digest: str = constant("", "A digest of an env that has no name, which shows whether a resume has another.")
    env_kwargs: Mapping[str, Any] = setting({}, "Keyword arguments of the env (`--env-arg`).")
    wrappers: tuple[str, ...] = setting(
        (), "Wrappers of each env, the innermost first, as `module:Name` or `module:Name(key=value)` (`--wrapper`)."
    )
    wrapper_kwargs: list[Mapping[str, Any]] = constant([], "The arguments of each wrapper, if any of them has some.")
    frame_stack: int = setting(1, "Latest observations that are stacked into one. For an Atari id it is 4.", 1, 16)
    batched: bool = setting(False, "Whether each worker builds one vector env, by calling `factory(num_envs=k)`.")
    mask: str = setting(
        "", "The action mask's place: `obs:KEY`, `info:KEY`, `method:NAME` or `none`. One with a usual name is found."
    )
    max_items: int = setting(
        256, "The most items in an observation's Sequence, and bytes in a text with no limit. 0 leaves both out.", 0
    )
    ignore_keys: tuple[str, ...] = setting((), "Parts of the observation that are left out, with dots for nested keys.")
    adapt_env: bool = constant(
        True, "Whether masks and frame stacks are searched for, and `frame_stack` applies to every env."
    )
    info_last: tuple[str, ...] = setting((), "Keys of `info` whose last value in an episode is logged.")
    info_sum: tuple[str, ...] = setting((), "Keys of `info` whose sum over an episode is logged.")
    teams: Mapping[str, Any] | tuple[str, ...] = setting(
        (), "Agents or groups that each have their own policy, as in `player_0,player_1`. A dict names the teams too."
    )
    players: Mapping[str, Any] = setting(
        {}, "The player of each team that does not learn: `random`, a run, or `FILE.py:function` (`--player`)."
    )
    pool: int = setting(0, "Snapshots of the policy against which a two-sided game is also played.", 0, 100)
    pool_share: float = setting(0.25, "Share of the games that is played against the pool.", 0, 1, above=True)


@dataclass(frozen=True)
class AtariConfig:
    frame_size: int = setting(84, "Side in pixels of the square that each frame is resized to.", 8, 160)
    life_loss: bool = setting(False, "Whether a lost life ends an episode for learning. Scores are still whole games.")
    fire_on_reset: bool = setting(False, "Whether FIRE is pressed as an episode starts, which some games wait for.")
    fixed_skip: int = constant(0, "The frames in a step, or 0 for the id's own.", 0)


@dataclass(frozen=True)
class NetworkConfig:
    hidden: tuple[int, ...] | Literal["auto"] = setting(
        (64, 64), "Widths of the hidden layers. `auto` is 64,64, or none after a lone CNN.", 1, 16_384
    )
    critic_hidden: tuple[int, ...] | Literal["same"] = setting(
        "same", "Widths of the critic's hidden layers, if they are not the `same` as `hidden`.", 1, 16_384
    )
    activation: Literal["tanh", "relu", "elu", "gelu", "silu", "leaky_relu"] = setting(
        "tanh",
        "The hidden layers' `tanh` or `relu`, or, without the native kernel, `elu`, `gelu`, `silu` or `leaky_relu`.",
    )
    layer_norm: bool = setting(False, "Whether a LayerNorm comes before each activation.")
    convs: tuple[tuple[int, int, int], ...] = setting(
        ((16, 6, 3), (32, 4, 2)), "The convolutions for an image, each as `(channels,kernel,stride)`.", 1, 16_384
    )
    image_features: int | Literal["auto"] = setting(
        128, "Units of the dense layer after the convolutions. `auto` is 512, or 256 in a Dict or a Tuple.", 1, 16_384
    )
    channels: Literal["auto", "first", "last", "shorter"] = setting(
        "auto", "The axis of an image's channels: `first`, `last`, or the `shorter` of those. `auto` goes by its shape."
    )
    all_images: bool = constant(
        True, "Whether stacks of colour frames, and grey frames that are not bytes, are images."
    )
    strict_images: bool = constant(
        False, "Whether only bytes from 0 to 255 on three axes or more are an image, whose convolutions have no border."
    )
    typed_inputs: bool = constant(True, "Whether a module of your own gets integers and bools as they are.")
    lstm: int = setting(0, "Size of the policy's LSTM, which is reset at each episode. 0 gives it none.", 0, 4096)
    critic_keys: tuple[str, ...] = setting(
        (), "Parts of the observation that only the critic sees, with dots for nested keys. Acting needs none of them."
    )
    action_std: float | Literal["auto"] = setting(
        1.0,
        "First standard deviation of a Gaussian policy, where 1 is half the action's range. `auto` is 0.5, or "
        "0.75 / √(the number of actions) if that is more.",
        0,
        above=True,
    )
    normalize_obs: bool = setting(False, "Whether Box observations are standardised by running statistics.")
    obs_limit: float = constant(10.0, "Bound on the size of a standardised observation.", 0, 1e6, above=True)
    scale_one_hot: bool = constant(
        False, "Whether the one-hot vector of a Discrete observation with n values is multiplied by min(√n, 10)."
    )
    pixel_floor: float = constant(
        0.1,
        "Variance floor of image normalisation. Each pixel is divided by "
        "sqrt(its variance + `pixel_floor` × the mean variance of all pixels).",
        0,
        1000,
    )


@dataclass(frozen=True)
class RewardConfig:
    gamma: float = setting(0.99, "Discount factor.", 0, 1)
    normalize_returns: bool = setting(
        False, "Whether rewards are divided by the root mean square of the discounted return, and then clipped to ±10."
    )
    clip_rewards: bool = setting(False, "Whether rewards are clipped to ±1 for learning. Reported returns are not.")


@dataclass(frozen=True)
class OptimizerConfig:
    optimizer: Literal["rmsprop", "adam", "soap"] = setting(
        "rmsprop", "`rmsprop`, `adam` or `soap`. A SOAP update takes longer and learns more."
    )
    lr: float = setting(1e-3, "Learning rate, or a schedule of it. Hogwild's presets lower it for more workers.", 0, 10)
    lr_schedule: tuple[float, ...] = schedule_of("lr")
    lr_decay: bool | int | tuple[bool, int] = setting(
        False,
        "Decay of the learning rate. With `true` it falls linearly to 0 at the end of the run. With a number N it is "
        "divided by 1 + the steps so far / N. `True,N` does both.",
        2,
    )
    eps: float = setting(1e-10, "Epsilon, which is inside RMSProp's square root, and outside Adam's and SOAP's.", 1e-30)
    bias_correction: bool = constant(True, "Whether RMSProp corrects its mean square for having started at 0.")
    soap_outputs: int = constant(512, "The most outputs of a layer that SOAP rotates, as well as its inputs.", 0, 512)
    weight_decay: float = setting(0.0, "Decoupled weight decay, as in AdamW. Biases are exempt.", 0, 10)
    max_norm: float = setting(0.5, "Norm to which the gradient is clipped.", 0, above=True)


@dataclass(frozen=True)
class ReplayConfig:
    replay_size: int = setting(100_000, "Transitions that the replay memory holds.", 1)
    replay_start: int = setting(1_000, "Steps that are collected before learning starts.", 1)
    replay_ratio: float = setting(8.0, "Transitions that are sampled for each env step.", 0, 10_000, above=True)
    batch_size: int = setting(128, "Transitions in each update.", 1, 1_000_000)
    n_step: int | Literal["auto"] = setting(
        3,
        "Rewards that a target sums before it bootstraps. `auto` is 2 until a step terminates, and from then on 3.",
        1,
        1000,
    )
    burn_in: float = constant(0.5, "The steps that renew a replayed sequence's state, as a share of its length.", 0, 10)
    demonstration_share: float = constant(0.25, "Share of each batch that is drawn from any demonstrations.", 0, 0.9)
    priority_alpha: float = setting(0.0, "Exponent of the priorities in sampling, so 0 is uniform.", 0, 1)
    priority_beta: float = constant(
        0.4, "First exponent of the importance weights, which rises to 1 over the run.", 0, 1
    )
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
    "noise_limit": "Leave it out, and give action_std a number.",
    "pessimism_gap": "Leave it out: the lower of the critics counts once an episode has terminated.",
    "actor_lr_share": "Leave it out: the actor learns at lr, as the critics do.",
    "steer_kl": "Leave it out: the learning rate does not follow the KL divergence.",
    "lr_halving_steps": "Give its number as lr_decay=N, or lr_decay=false for a steady learning rate.",
}
