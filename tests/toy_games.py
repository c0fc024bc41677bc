"""Batched envs and games of several agents, with known answers."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from pettingzoo import AECEnv, ParallelEnv


class Counters(gym.vector.VectorEnv):
    """Each copy observes (episode, step), and is paid its action. It reuses all of its arrays.

    The copy that is seeded with s takes `lengths[s % len(lengths)]` steps, and is truncated if s is odd. In
    `info["legal"]` the action `step % 3` is illegal, and at an episode's end all are. `info["stats"]["step"]` counts.
    """

    single_observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs, mode="NextStep", lengths=(2, 3, 5), render_mode=None):
        self.num_envs, self.mode, self.all_lengths = num_envs, AutoresetMode(mode), np.array(lengths)
        self.metadata, self.render_mode = {"autoreset_mode": self.mode}, render_mode
        self.obs, self.rewards = np.zeros((num_envs, 2), np.float32), np.zeros(num_envs)
        self.over, self.ids, self.bonus = np.zeros(num_envs, bool), np.arange(num_envs), 0

    def restart(self, chosen):
        self.obs[chosen] = self.obs[chosen] * [1, 0] + [1, 0]
        self.over[chosen] = False

    def info(self):
        legal = (self.obs[:, 1:] % 3 != np.arange(3)) & ~self.over[:, None]
        return {"legal": legal, "stats": {"step": self.obs[:, 1].copy()}}

    def action_masks(self):
        return self.info()["legal"]

    def reset(self, *, seed=None, options=None):
        self.restart((options or {}).get("reset_mask", slice(None)))
        self.rewards[:] = 0
        if seed is not None:
            self.ids, self.obs[:] = seed + np.arange(self.num_envs), 0
        return self.obs, self.info()

    def step(self, actions):
        resetting = self.over.copy()
        assert self.mode is AutoresetMode.NEXT_STEP or not resetting.any()
        self.obs[:, 1] += 1
        self.restart(resetting)
        self.rewards[:] = (actions + self.bonus) * ~resetting
        self.over = self.obs[:, 1] == self.all_lengths[self.ids % len(self.all_lengths)]
        terminated, truncated, info = self.over & (self.ids % 2 == 0), self.over & (self.ids % 2 == 1), self.info()
        if self.mode is AutoresetMode.SAME_STEP and self.over.any():
            final = {"final_obs": self.obs.copy(), "final_info": info}
            self.restart(self.over.copy())
            info = self.info() | final
        return self.obs, self.rewards, terminated, truncated, info

    def render(self):
        return [np.full((8, 8, 3), number, np.uint8) for number in self.ids]


class Relay(ParallelEnv):
    """Agents that die and join in a game of 6 steps. Each observes (its number, the step).

    "early" plays steps 0 and 1 and dies; "whole" plays all six, and "late" the last three, and they are truncated.
    Agent n is paid n + 1 a step for action 1, and nothing for action 0. So the best returns are 2, 12 and 9.
    """

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ["early", "whole", "late"]  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode, self.bonus = render_mode, 0

    def observation_space(self, agent):
        return spaces.Box(0, 6, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agents):
        return {agent: np.array([self.possible_agents.index(agent), self.t], np.float32) for agent in agents}

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["early", "whole"]
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        seen = self.agents + ["late"] * (self.t == 3)
        rewards = {a: (self.possible_agents.index(a) + 1) * actions[a] + self.bonus for a in actions}
        terminations = {agent: agent == "early" and self.t == 2 for agent in seen}
        truncations = dict.fromkeys(seen, self.t == 6)
        self.agents = [agent for agent in seen if not (terminations[agent] or truncations[agent])]
        return self.observe(seen), rewards, terminations, truncations, {a: {"stats": {"step": self.t}} for a in seen}

    def render(self):
        return np.full((8, 8, 3), self.t, np.uint8)


class Nim(AECEnv):
    """Two players take one or two stones in turn (action 0 or 1), and who takes the last wins 1 from the other.

    Leaving a multiple of three wins, so from the default heap the first player should. `tip` is paid to the player
    who waits, for each stone taken. The mask is in the observation, or with `mask_in="info"` in the info.
    """

    metadata = {"name": "nim"}  # noqa: RUF012
    possible_agents = ["first", "second"]  # noqa: RUF012

    def __init__(self, stones=7, tip=0.0, mask_in="obs"):
        self.stones, self.tip, self.mask_in = stones, tip, mask_in

    def observation_space(self, agent):
        heap = spaces.Discrete(self.stones + 1)
        return spaces.Dict(action_mask=spaces.MultiBinary(2), heap=heap) if self.mask_in == "obs" else heap

    def action_space(self, agent):
        return spaces.Discrete(2)

    def legal(self):
        return (self.heap > np.arange(2)).astype(np.int8)

    def observe(self, agent):
        return {"heap": self.heap, "action_mask": self.legal()} if self.mask_in == "obs" else self.heap

    def tell(self):
        self.infos = {agent: {"action_mask": self.legal()} if self.mask_in == "info" else {} for agent in self.agents}

    def reset(self, seed=None, options=None):
        self.heap, self.agents, self.agent_selection = self.stones, list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.tell()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert self.legal()[action], "illegal move"
        self.heap -= action + 1
        self.agent_selection = "second" if mover == "first" else "first"
        won = int(self.heap == 0)
        self.rewards = {mover: won, self.agent_selection: self.tip * (action + 1) - won}
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, bool(won))
        self.tell()


class Cards(AECEnv):
    """What the two card games share: `pay` ends the game, and gives the first player `chips` of the second's."""

    metadata = {}  # noqa: RUF012
    possible_agents = ["player_0", "player_1"]  # noqa: RUF012
    generator = np.random.default_rng()

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.generator = self.generator if seed is None else np.random.default_rng(seed)
        self.cards, self.history = self.generator.permutation(3), ""
        self.agents, self.agent_selection = list(self.possible_agents), "player_0"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def pay(self, chips):
        self._cumulative_rewards = {"player_0": chips, "player_1": -chips}
        self.terminations = dict.fromkeys(self.agents, True)


class Kuhn(Cards):
    """Kuhn poker. Action 0 passes ("p") and 1 bets ("b"). A player sees its card and the betting, as one of 12."""

    TURNS = ("", "p", "b", "pb")

    def observation_space(self, agent):
        return spaces.Discrete(12)

    def observe(self, agent):
        turn = self.TURNS.index(self.history) if self.history in self.TURNS else 0
        return 3 * turn + self.cards[self.possible_agents.index(agent)]

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.history += "pb"[action]
        self.agent_selection = self.possible_agents[len(self.history) % 2]
        if self.history not in self.TURNS:
            self.pay(kuhn_payoff(self.cards, self.history))


def kuhn_payoff(cards, history):
    showdown = 1 if cards[0] > cards[1] else -1
    return {"pp": showdown, "bp": 1, "pbp": -1, "bb": 2 * showdown, "pbb": 2 * showdown}[history]


def kuhn_exploitability(bets):
    """Returns the mean over both seats of what a best response wins. `bets` has the chance of a bet for each of 12."""

    def value(
        seat, card, history, reach
    ):  # `reach` has the chance of each card of the other player's, and of this play.
        if history not in Kuhn.TURNS:
            deals = {other: (other, card) if seat else (card, other) for other in reach}
            return (-1) ** seat * sum(reach[other] * kuhn_payoff(deals[other], history) for other in reach)
        if len(history) % 2 == seat:
            return max(value(seat, card, history + move, reach) for move in "pb")
        bet = {other: bets[3 * Kuhn.TURNS.index(history) + other] for other in reach}
        passed = value(seat, card, history + "p", {other: reach[other] * (1 - bet[other]) for other in reach})
        return passed + value(seat, card, history + "b", {other: reach[other] * bet[other] for other in reach})

    deals = [(seat, card, dict.fromkeys({0, 1, 2} - {card}, 1 / 6)) for seat in range(2) for card in range(3)]
    return sum(value(seat, card, "", reach) for seat, card, reach in deals) / 2


class Fold(Cards):
    """The first player loses 3 chips with its first move, so the second wins them and never moves."""

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def observe(self, agent):
        return 0

    def step(self, action):
        return self._was_dead_step(action) if self.terminations[self.agent_selection] else self.pay(-3)


class Signal(ParallelEnv):
    """A caller sees one of three colours and says one of three words, and two runners are paid 1 for naming the colour.

    A runner sees (its number, the word). The caller is paid `wage`, and the game is truncated after `length` steps.
    The state is (the colour, the step). `masked` forbids a runner's action 3, which would be of no use anyway.
    """

    metadata = {}  # noqa: RUF012
    possible_agents = ["caller_0", "runner_0", "runner_1"]  # noqa: RUF012
    generator = np.random.default_rng()

    def __init__(self, length=3, wage=None, masked=False):
        self.length, self.wage, self.masked = length, wage, masked

    def observation_space(self, agent):
        seen = spaces.Box(-1, 2, (2,), np.float32)
        seen = spaces.Dict(seen=seen, action_mask=spaces.MultiBinary(4)) if self.masked else seen
        return spaces.Discrete(3) if agent == "caller_0" else seen

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "caller_0" else spaces.Discrete(4)

    def state(self):
        return np.array([self.colour, self.t])

    def observe(self):
        seen = {f"runner_{number}": np.float32([number, self.word]) for number in range(2)}
        mask = np.int8([1, 1, 1, 0])
        return {"caller_0": self.colour} | {
            a: {"seen": x, "action_mask": mask} if self.masked else x for a, x in seen.items()
        }

    def reset(self, seed=None, options=None):
        self.generator = self.generator if seed is None else np.random.default_rng(seed)
        self.t, self.word, self.colour, self.agents = 0, -1, self.generator.integers(3), list(self.possible_agents)
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        assert not (self.masked and 3 in actions.values()), "illegal move"
        self.t, self.word = self.t + 1, actions["caller_0"]
        rewards = {agent: float(actions[agent] == self.colour) for agent in ("runner_0", "runner_1")}
        rewards["caller_0"] = sum(rewards.values()) / 2 if self.wage is None else self.wage
        names, self.agents = self.agents, self.agents * (self.t < self.length)
        return self.observe(), rewards, dict.fromkeys(names, False), dict.fromkeys(names, not self.agents), {}
