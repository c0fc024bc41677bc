"""PettingZoo's games: each possible agent is a slot, which is absent while the agent is out of the game."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.core.checks import Mismatch, conform
from asyncrl.core.padding import padded
from asyncrl.core.spaces import nest
from asyncrl.sampler._cinfo import batch_infos
from asyncrl.sampler.backends.infos import Found, locate
from asyncrl.sampler.backends.masks import INFO_MASKS, NO_MASK, ActionMask, has_source, info_mask
from asyncrl.sampler.backends.offers import count_choices, mask_in, offered_mask, takes
from asyncrl.sampler.backends.roles import Role, side_by_side
from asyncrl.sampler.backends.slots import (
    RESULT,
    Info,
    MultiSlotBackend,
    Options,
    Seed,
    Step,
    Traits,
    as_reward,
    reset_result,
    step_result,
)
from asyncrl.sampler.layout import Layout, blank

NEEDED = np.array([True])
Spaces: TypeAlias = tuple[gym.Space, gym.Space]  # An agent has these observations and actions.


class Reader(NamedTuple):
    """This reads the observations of one role."""

    layout: Layout
    mask: ActionMask | None


class Game(MultiSlotBackend):
    """A slot that has moved keeps its observation until the move's outcome arrives. A finished game resets at once."""

    holds = False
    state: np.ndarray | None  # The game's is read once in a step, if it is wanted.

    def __init__(self, env: Any, options: Options) -> None:
        if not getattr(env, "possible_agents", None):
            raise Mismatch("it must list its possible_agents, since each of them gets a slot")
        super().__init__(env, options, len(env.possible_agents))
        self.agents = list(env.possible_agents)
        self.slots = {agent: slot for slot, agent in enumerate(self.agents)}
        spaces = [(env.observation_space(agent), env.action_space(agent)) for agent in self.agents]
        distinct = [pair for slot, pair in enumerate(spaces) if spaces.index(pair) == slot]
        if len(distinct) > 1 and not options.teams:
            raise self._unequal(distinct[0], distinct[1], self.agents[spaces.index(distinct[1])])
        masks = self._masks_of(distinct, [self.agents[spaces.index(pair)] for pair in distinct])
        seen = self.as_seen(*(obs for obs, _ in distinct))
        roles = [Role(obs, pair[1], mask) for obs, pair, mask in zip(seen, distinct, masks, strict=True)]
        whole = roles[0]
        if len(roles) > 1 or options.game_state:
            whole, roles = side_by_side(roles, self._state_space() if options.game_state else None)
        self.roles = roles
        self.kinds = [distinct.index(pair) for pair in spaces]  # by slot: the index of its role
        self.traits = Traits(
            whole.observation_space,
            whole.action_space,
            {**getattr(env, "metadata", {}), "can_be_absent": True},
            getattr(env, "render_mode", None),
            whole.mask,
            agents=self.num_slots,
            can_be_absent=True,
            holds=self.holds,
            autoreset_mode=AutoresetMode.SAME_STEP,
            names=tuple(map(str, self.agents)),
            roles=tuple(roles[kind] for kind in self.kinds),
        )

    def _unequal(self, first: Spaces, other: Spaces, agent: Hashable) -> Mismatch:
        index = int(first[0] == other[0])
        return Mismatch(
            f"its agents are the rows of one vector env, but the {('observation', 'action')[index]}_space of {agent!r} "
            f"is {other[index]} and that of {self.agents[0]!r} is {first[index]}. Make them equal by padding, with "
            "PadObservationsV1 and PadActionSpaceV1 from pettingzoo.utils.wrappers, or for a parallel game with "
            "PadObservationsParallelV1 and PadActionSpaceParallelV1."
        )

    def _masks_of(self, distinct: list[Spaces], agents: list[Hashable]) -> list[str]:
        """A mask that was asked for goes to the roles that can have it, or to all if none can, which is an error."""
        asked = self.options.mask
        if asked == NO_MASK:
            return [""] * len(distinct)
        offers = [self._own_mask(*pair, agent) for pair, agent in zip(distinct, agents, strict=True)]
        fits = [count_choices(actions) and has_source(obs, asked) for obs, actions in distinct]
        yields = len(distinct) > 1 and asked in INFO_MASKS  # It may be meant for only the roles that have no other.
        return [
            asked if asked and (fit or not any(fits)) and not (offer and yields) else offer
            for fit, offer in zip(fits, offers, strict=True)
        ]

    def _own_mask(self, observation_space: gym.Space, action_space: gym.Space, agent: Hashable) -> str:
        if not count_choices(action_space):
            return ""
        if self.options.inspects:
            source = offered_mask(self.env, observation_space, action_space, agent)
        else:
            source = mask_in(observation_space)[0]
        return source or info_mask(self.first_info())

    def _state_space(self) -> gym.Space:
        self.first_info()
        try:
            return gym.spaces.Box(-np.inf, np.inf, np.asarray(self.env.state(), np.float32).shape)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise Mismatch(f"the algorithm asks for its state(), which gives no array of numbers: {error}") from None

    def prepare(self, layout: Layout) -> None:
        super().prepare(layout)
        self.takes_agent: dict[str, bool] = {}  # by the name of a method that gives a mask
        self.obs = [blank(leaf, self.num_slots) for leaf in layout.ring]
        self.final_obs = [blank(leaf, self.num_slots) for leaf in layout.ring]
        self.readers = []
        self.masks = []  # the flat masks in the ring, and any mask inside an observation
        for role in self.roles:
            own = layout if role.obs == slice(None) else role.layout()
            mask = ActionMask(role.mask, own, role.action_space) if role.mask else None
            self.readers.append(Reader(own, mask))
            in_mask = mask.path if mask and mask.kind == "obs" else None
            self.masks += [
                rows
                for index, (leaf, rows) in enumerate(zip(own.ring, self.obs[role.obs], strict=True))
                if (mask and index == own.mask_index) or (in_mask and leaf.path[: len(in_mask)] == in_mask)
            ]

    @abstractmethod
    def first_info(self) -> Info:
        """Reset the env, and return all of its agents' infos in one."""

    @abstractmethod
    def start(self, seed: Seed, options: dict[str, Any] | None) -> None:
        """Reset the env, and call `arrive` for the agents that move first."""

    @abstractmethod
    def play(self, moves: dict[Hashable, Any]) -> None:
        """Make the moves, and call `arrive` for each agent that is to move next or whose episode has ended."""

    def interrupt(self, agent: Hashable) -> None:
        """Truncates the episode of an agent that is waiting for an outcome."""
        self.arrive(agent, None, 0, False, True, {})

    def arrive(self, agent: Hashable, obs: Any, reward: object, terminated: bool, truncated: bool, info: Info) -> None:
        """Take what the game tells an agent. A reward that comes before its first move is paid with that move."""
        if agent not in self.slots:
            raise Mismatch(f"its agent {agent!r} is not one of its possible_agents")
        slot = self.slots[agent]
        try:
            paid = float(reward) if isinstance(reward, int | float) else as_reward(reward)
            self.owed[slot] += paid
            self.returns[slot] = self.returns.get(slot, 0.0) + paid
            if not (terminated or truncated):
                self._observe(self.obs, slot, obs, info)
                self.acting[slot] = True
                self.infos[slot] = info
            elif obs is not None and self.moved[slot]:
                self._observe(self.final_obs, slot, obs, info)
            elif self.moved[slot]:
                self._keep_as_final(slot)
        except Mismatch as error:
            raise Mismatch(str(error), slot) from None
        if self.moved[slot]:
            self.moved[slot] = False
            self.lengths[slot] += 1
            self.outcome.present[slot] = True
            self.outcome.rewards[slot] = self.owed[slot]
            self.outcome.terminated[slot] = terminated
            self.outcome.truncated[slot] = truncated
            self.outcome_infos[slot] = dict(info)
            self.owed[slot] = 0
        if terminated or truncated:
            self.owed[slot] = 0
            self.lengths[slot] = 0

    def _observe(self, into: list[np.ndarray], slot: int, obs: Any, info: Info) -> None:
        role = self.roles[self.kinds[slot]]
        layout, mask = self.readers[self.kinds[slot]]
        carried = layout.carried
        values = [
            value if leaf.dtype == object else conform(f"its observation{leaf.label}", value, leaf.shape, leaf.dtype)
            for leaf, value in zip(carried.leaves, padded(carried, obs, "its observation"), strict=True)
        ]
        if self.watches_infos and info and layout.choices and (not mask or role.mask == self.options.mask):
            self.watch(info)
        if mask:
            needed = NEEDED if into is self.obs else ~NEEDED
            legal = mask.read(obs, info, lambda name: self._mask_from(name, self.agents[slot]), needed)
            values.insert(layout.mask_index, legal[0])
        for rows, value in zip(into[role.obs], values, strict=True):
            rows[slot] = value
        if self.options.game_state:
            if self.state is None:
                self.state = conform("its state()", self.env.state(), into[-1].shape[1:], into[-1].dtype)
            into[-1][slot] = self.state

    def _mask_from(self, name: str, agent: Hashable) -> Any:
        """A method takes the agent, or else gives the mask of the agent to move, or a dict of every agent's."""
        found = self.get_attr(name)
        if callable(found):
            if name not in self.takes_agent:
                self.takes_agent[name] = takes(found, agent)
            found = found(agent) if self.takes_agent[name] else found()
        return found[agent] if isinstance(found, Mapping) and agent in found else found

    def _keep_as_final(self, slots: int | np.ndarray) -> None:
        for final, rows in zip(self.final_obs, self.obs, strict=True):
            final[slots] = rows[slots]

    def _begin(self, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        self.acting = np.zeros(self.num_slots, bool)
        self.moved = np.zeros(self.num_slots, bool)  # The agent has moved, and waits for the outcome.
        self.owed = np.zeros(self.num_slots)
        self.lengths = np.zeros(self.num_slots, np.int64)
        self.infos: dict[int, Info] = {}  # by slot: the info of the observation that it is to act on
        self.returns: dict[int, float] = {}  # by slot: all that its agent has earned in this game, if it has joined
        self.has_moved = np.zeros(self.num_slots, bool)
        self.state = None
        self.start(seed, options)
        if not self.acting.any():
            raise Mismatch("its reset left no agent to move")

    def reset(self, chosen: np.ndarray, seed: Seed = None, options: dict[str, Any] | None = None) -> Info:
        if not chosen.all():
            raise Mismatch("a reset_mask must choose all of a game's agents, or none of them")
        self.log.take(np.flatnonzero(chosen))
        self._clear_outcome()
        self._begin(seed, options)
        self._unmask_absent()
        return self._batched_info()

    def step(self, actions: list[np.ndarray], rollout: bool) -> Step:
        movers = self.acting.nonzero()[0].tolist()
        self.moved |= self.acting
        self.has_moved |= self.acting
        self.acting = np.zeros(self.num_slots, bool)
        self.infos = {}
        self.state = None
        outcome = self._clear_outcome()
        result = []
        self.play({self.agents[slot]: self._action(actions, slot) for slot in movers})
        if self.options.max_episode_steps and self.lengths.max() == self.options.max_episode_steps:
            self._cut()
        if not np.count_nonzero(self.acting):
            for slot in np.flatnonzero(self.moved).tolist():  # The game ended without telling these agents.
                self.arrive(self.agents[slot], None, 0, True, False, {})
            if self.options.teams:
                idle = np.array([slot for slot in self.returns if not self.has_moved[slot]], np.int64)
                result = [(RESULT, idle, [self.returns.get(slot, np.nan) for slot in range(self.num_slots)])]
            self._begin()
        self._unmask_absent()
        if not rollout:
            return outcome._replace(info=self._batched_info())
        self.log.add(self.outcome_infos, self.find)
        ended = (outcome.terminated | outcome.truncated).nonzero()[0]
        if not (len(ended) or self.info_keys):
            return outcome
        slots = self.wanted_finals(outcome.terminated, outcome.truncated)
        report = self.report(self.outcome_infos, ended)
        logged, picked = report or (None, [])
        return outcome._replace(
            info=(logged, [*picked, *result]) if result else report,
            finals=(slots, [rows[slots] for rows in self.final_obs]) if len(slots) else None,
        )

    def _action(self, actions: list[np.ndarray], slot: int) -> Any:
        kind = self.kinds[slot]
        return nest(self.readers[kind].layout.action_tree, [leaf[slot] for leaf in actions[self.roles[kind].actions]])

    def _clear_outcome(self) -> Step:
        flags = np.zeros((3, self.num_slots), bool)
        self.outcome = Step(np.zeros(self.num_slots), flags[0], flags[1], flags[2], None)
        self.outcome_infos: dict[int, Info] = {}
        return self.outcome

    def _cut(self) -> None:
        """Truncates every agent's episode, because one of them has reached max_episode_steps."""
        arrived = self.acting & (self.lengths > 0)
        self.log.count("cut", arrived | self.moved)
        self._keep_as_final(arrived)
        self.outcome.truncated[arrived] = True
        self.acting[:] = False
        for slot in np.flatnonzero(self.moved).tolist():
            self.interrupt(self.agents[slot])

    def _unmask_absent(self) -> None:
        if self.masks and len(absent := (~(self.acting | self.moved)).nonzero()[0]):
            for rows in self.masks:
                rows[absent] = 1

    def _batched_info(self) -> Info:
        payloads: list[tuple[int, list[Info]]] = [(slot, [info]) for slot, info in self.infos.items()]
        for slot in np.flatnonzero(self.outcome.terminated | self.outcome.truncated).tolist():
            obs = nest(self.layout.ring_tree, [rows[[slot]][0] for rows in self.final_obs])
            payloads.append((slot, [{"final_obs": obs, "final_info": self.outcome_infos[slot]}]))
        batcher: gym.vector.VectorEnv = gym.vector.VectorEnv()
        batcher.num_envs = self.num_slots
        return {**batch_infos(payloads, batcher._add_info), "present": self.outcome.present, "acting": self.acting}

    def find(self, info: Any, key: str) -> Iterator[Found]:
        for slot, own in info.items():
            if found := locate(own, key):
                yield slot, getitem(*found)

    def who(self, number: int, slot: int | None) -> str:
        return f"env {number}" if slot is None else f"agent {self.agents[slot]!r} of env {number}"


class ParallelGame(Game):
    def start(self, seed: Seed, options: dict[str, Any] | None) -> None:
        obs, infos = reset_result(self.env.reset(seed=seed, options=options))
        for agent in self.env.agents:
            self.arrive(agent, obs.get(agent), 0, False, False, infos.get(agent, {}))

    def play(self, moves: dict[Hashable, Any]) -> None:
        obs, rewards, terminations, truncations, infos = step_result(self.env.step(moves))
        playing = dict.fromkeys(self.env.agents)
        for agent in moves | playing:
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (truncated or agent in playing)
            self.arrive(agent, obs.get(agent), rewards.get(agent, 0), terminated, truncated, infos.get(agent, {}))

    def first_info(self) -> Info:
        infos = reset_result(self.env.reset())[1]  # It may have keys that are not agents, such as "common".
        return {key: value for agent in self.env.agents for key, value in infos.get(agent, {}).items()}


class TurnBasedGame(Game):
    holds = True

    def start(self, seed: Seed, options: dict[str, Any] | None) -> None:
        self.env.reset(seed=seed, options=options)
        self._next_turn()

    def play(self, moves: dict[Hashable, Any]) -> None:
        self.env.step(*moves.values())
        self._next_turn()

    def _next_turn(self) -> None:
        while self.env.agents:
            obs, reward, terminated, truncated, info = self.env.last()
            self.arrive(self.env.agent_selection, obs, reward, terminated, truncated, info)
            if not (terminated or truncated):
                return
            self.env.step(None)  # which takes a finished agent out of the game

    def interrupt(self, agent: Hashable) -> None:
        env = self.env
        if agent not in env.agents:
            return super().interrupt(agent)
        reward = env._cumulative_rewards[agent]  # what `last` would give at its turn
        return self.arrive(agent, env.observe(agent), reward, env.terminations[agent], True, env.infos[agent])

    def first_info(self) -> Info:
        self.env.reset()
        return {key: value for agent in self.env.agents for key, value in self.env.infos.get(agent, {}).items()}
