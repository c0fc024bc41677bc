"""Atari games with native preprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from asyncrl.core.checks import Mismatch, unknown, whole
from asyncrl.sampler._catari import Frames
from asyncrl.sampler.backends.single import Single
from asyncrl.sampler.factories import EnvLike, Factory, find_spec
from asyncrl.sampler.vector import VectorEnv, make_vec

GAME_OPTIONS = (
    "mode",
    "difficulty",
    "frameskip",
    "full_action_space",
    "max_num_frames_per_episode",
    "repeat_action_probability",
    "render_mode",
)
USUAL_SKIP = 4  # An id that skips no frames leaves that to its preprocessing, which skips this many.


def is_atari(spec: EnvSpec | None) -> bool:
    return spec is not None and spec.entry_point == "ale_py.env:AtariEnv"


def area_weights(start: int, end: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of an area resize: each output pixel's first input, and its share of each from there."""
    edges = np.linspace(start, end, size + 1)
    taps = min(int(np.ceil((end - start) / size)) + 1, end - start)
    first = np.minimum(edges[:-1].astype(np.int64), end - taps)
    inputs = first[:, None] + np.arange(taps)
    overlap = np.minimum(edges[1:, None], inputs + 1) - np.maximum(edges[:-1, None], inputs)
    return first, (overlap.clip(0) * size / (end - start)).astype(np.float32)


def _emulator() -> Any:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return ale_py.ALEInterface()


def _load(ale: Any, game: str) -> None:
    from ale_py import roms

    ale.loadROM(str(roms.get_rom_path(game)))


@cache
def _survey(game: str, full_action_space: bool) -> tuple[list[Any], tuple[int, int]]:
    """Return a game's actions and screen size. It is cached, so that an env loads its ROM (0.2 s) only to reset."""
    ale = _emulator()
    _load(ale, game)
    return ale.getLegalActionSet() if full_action_space else ale.getMinimalActionSet(), ale.getScreenDims()


@dataclass(frozen=True)
class Preprocessing:
    """The options that `make_atari` documents."""

    size: int | tuple[int, int] = 84
    crop: tuple[int, int, int, int] | None = None
    stack: int = 4
    frame_skip: int | tuple[int, int] = USUAL_SKIP  # As in ale-py, a pair is a range to draw from, without its end.
    noop_max: int = 30
    fire_on_reset: bool = False
    life_loss: bool = False

    def __post_init__(self) -> None:
        if np.shape(self.size) not in ((), (1,), (2,)):
            raise ValueError(f"size must be a side, or (height, width); got {self.size!r}")
        if self.crop is not None:
            if np.shape(self.crop) != (4,):
                raise ValueError(f"crop must be four numbers, (top, bottom, left, right); got {self.crop!r}")
            for edge in self.crop:
                whole("each edge of crop", edge, 0)
        for side in np.ravel(self.size):
            whole("size", side)
        whole("stack", self.stack)
        if np.shape(self.frame_skip) not in ((), (2,)) or (np.diff(np.ravel(self.frame_skip)) < 1).any():
            raise ValueError(f"frame_skip must be a number, or a range as (least, most + 1); got {self.frame_skip!r}")
        for skip in np.ravel(self.frame_skip):
            whole("frame_skip", skip)
        whole("noop_max", self.noop_max, 0)


class AtariBackend(Single):
    """A lost life may end an episode for the learner, but the score that is reported is the whole game's."""

    @property
    def life_lost(self) -> bool:
        return self.env.unwrapped.life_lost

    @life_lost.setter
    def life_lost(self, value: bool) -> None:
        self.env.unwrapped.life_lost = value


class Atari(gym.Env[np.ndarray, int]):
    """For the same seed it plays the same game as gymnasium's AtariPreprocessing. It reuses its observation array."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    asyncrl_backend = AtariBackend

    def __init__(self, game: Mapping[str, Any], options: Preprocessing) -> None:
        size = tuple(np.broadcast_to(options.size, 2).tolist())
        self._actions, (height, width) = _survey(game["game"], game.get("full_action_space", False))
        top, bottom, left, right = options.crop or (0, height, 0, width)
        if not (0 <= top <= bottom - size[0] <= height - size[0] and 0 <= left <= right - size[1] <= width - size[1]):
            raise ValueError(f"size {size} must fit in crop {options.crop}, and that in the {height}×{width} screen")
        self._tables = area_weights(top, bottom, size[0]), area_weights(left, right, size[1])
        self._game = game
        self._options = options
        self._noop = type(self._actions[0]).NOOP  # some games' action sets lack it
        self._fire = [action for action in self._actions if options.fire_on_reset and action.name == "FIRE"]
        self.life_lost = False
        self.observation_space = gym.spaces.Box(0, 255, (options.stack, *size), np.uint8)
        self.action_space: gym.Space = gym.spaces.Discrete(len(self._actions))
        self.render_mode = game.get("render_mode")
        self.ale = _emulator()
        self._frames: Frames  # made by the first reset

    def _power_on(self, seed: int | None) -> None:
        numpy_seed, emulator_seed = np.random.SeedSequence(seed).generate_state(2)
        self.np_random = np.random.default_rng(int(numpy_seed))
        self._np_random_seed = -1 if seed is None else seed
        self.ale.setInt("random_seed", int(emulator_seed.view(np.int32)))
        self.ale.setFloat("repeat_action_probability", self._game["repeat_action_probability"])
        self.ale.setInt("max_num_frames_per_episode", self._game.get("max_num_frames_per_episode") or 0)
        _load(self.ale, self._game["game"])
        for name, choose in (("mode", self.ale.setMode), ("difficulty", self.ale.setDifficulty)):
            if self._game.get(name) is not None:
                choose(self._game[name])
        self._frames = Frames(self.ale, *self._tables, self._options.stack)

    def _skip(self) -> int:
        skip = self._options.frame_skip
        return int(self.np_random.integers(*skip) if isinstance(skip, tuple | list) else skip)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict[str, Any]]:
        ale = self.ale
        if seed is not None or not hasattr(self, "_frames"):
            self._power_on(seed)
        if seed is not None or not self.life_lost:
            ale.reset_game()
            self._score = 0.0
            noops = self.np_random.integers(1, self._options.noop_max + 1) if self._options.noop_max else 0
            for _ in range(noops):
                ale.act(self._noop)
                if ale.game_over():
                    ale.reset_game()
        self._owed = sum(ale.act(fire) for fire in self._fire for _ in range(self._skip()))  # paid with the next step
        self._lives = ale.lives()
        self.life_lost = False
        self._frames.restart()
        return self._frames.obs, self._info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(self._actions) or isinstance(action, float | np.floating):
            raise Mismatch(f"the action {action} is not in its action space, {self.action_space}")
        reward = self._frames.step(self._actions[action], self._skip()) + self._owed
        self._owed = 0
        self._score += reward
        terminated = self.ale.game_over(False)
        truncated = self.ale.game_truncated()
        lives = self.ale.lives()
        self.life_lost = self._options.life_loss and 0 < lives < self._lives and not (terminated or truncated)
        self._lives = lives
        return self._frames.obs, reward, terminated or self.life_lost, truncated, self._info()

    def _info(self) -> dict[str, Any]:
        return {"lives": self._lives, "score": self._score, "game_over": self.ale.game_over()}

    def render(self) -> Any:
        return self.ale.getScreenRGB() if self.render_mode else None


def atari_factory(
    env: EnvLike,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    sticky: float | None = None,
    frame_skip: int | tuple[int, int] | None = None,
    **preprocessing: Any,
) -> Factory:
    spec, env_kwargs = find_spec(env), env_kwargs or {}
    if spec is None or not is_atari(spec):
        raise ValueError(f"{env!r} is not an Atari id, such as 'ALE/Pong-v5'")
    for name in env_kwargs:
        if name not in GAME_OPTIONS:
            raise ValueError(unknown("Atari env argument", name, GAME_OPTIONS))
    game = {"repeat_action_probability": 0.25, **spec.kwargs, **env_kwargs}  # That is ale-py's default.
    if sticky is not None:
        game["repeat_action_probability"] = sticky
    if not 0 <= game["repeat_action_probability"] <= 1:
        raise ValueError(f"sticky must be from 0 to 1, got {game['repeat_action_probability']}")
    if frame_skip is None:
        own = spec.kwargs.get("frameskip", 1)
        frame_skip = env_kwargs.get("frameskip", USUAL_SKIP if own == 1 else own)
    return partial(Atari, game, Preprocessing(frame_skip=frame_skip, **preprocessing))


def make_atari(
    env: str,
    *,
    size: int | tuple[int, int] = 84,
    crop: tuple[int, int, int, int] | None = None,
    stack: int = 4,
    frame_skip: int | tuple[int, int] | None = None,
    noop_max: int = 30,
    sticky: float | None = None,
    fire_on_reset: bool = False,
    life_loss: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> VectorEnv:
    """Return a vector env of Atari games, with uint8 observations [stack, height, width] and unclipped rewards.

    Args:
        env: Any ale-py id, such as "ALE/Pong-v5".
        size: Size of a resized frame, as the side of a square or as (height, width).
        crop: Part of the screen to keep before resizing, as (top, bottom, left, right) in pixels.
        stack: Number of frames in an observation. The oldest comes first.
        frame_skip: Emulator frames for each action, or as in ale-py a range to draw that number from. The last two are
            max-pooled. The default is the id's own, or 4 for a NoFrameskip id.
        noop_max: Most no-op frames at a game's start. Their number is drawn from 1 to this, and 0 turns them off.
        sticky: Probability that a frame repeats the previous action. The default is the id's own.
        fire_on_reset: Whether FIRE is pressed at the start of each episode.
        life_loss: Whether a lost life terminates the episode. The next reset then carries on with the same game.
            `info["score"]` is the whole game's so far, and `info["game_over"]` marks its end.
        env_kwargs: Any of ale-py's mode, difficulty, frameskip, full_action_space, max_num_frames_per_episode,
            repeat_action_probability and render_mode.
        options: Further arguments for `make_vec`, such as num_envs and workers.
    """
    frames: dict[str, Any] = {"size": size, "crop": crop, "stack": stack, "frame_skip": frame_skip}
    starts: dict[str, Any] = {"noop_max": noop_max, "fire_on_reset": fire_on_reset, "life_loss": life_loss}
    return make_vec(atari_factory(env, env_kwargs, sticky=sticky, **frames, **starts), **options)
