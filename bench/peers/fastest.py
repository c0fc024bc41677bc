"""The fastest peers on a CPU: rejax and SBX in JAX, and RLtools in C++. They run in an environment of their own.

Each compiles before its clock starts, and gives that time apart.
"""

import time
from collections import deque
from statistics import fmean
from typing import Any

ENVIRONMENT = "fastest"


def _rejax(seed: int, **config: Any) -> tuple[Any, Any, Any, float]:
    """Return PPO, its first state, and one iteration. Its env is gymnax's CartPole in JAX, and not the user's."""
    import jax
    from rejax import PPO

    ppo = PPO.create(env="CartPole-v1", agent_kwargs={"activation": "tanh"}, **config)
    state, start = ppo.init_state(jax.random.PRNGKey(seed)), time.perf_counter()
    iterate = jax.jit(ppo.train_iteration)
    jax.block_until_ready(iterate(iterate(state)))  # The second call may have other weak types, and compile again.
    return ppo, state, lambda state: jax.block_until_ready(iterate(state)), time.perf_counter() - start


def rejax_rate(seconds: float) -> dict[str, Any]:
    _, state, iterate, compiled = _rejax(1, num_envs=1024, num_steps=16, num_epochs=1, num_minibatches=8)
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        state, steps = iterate(state), steps + 1024 * 16
    return {"value": steps / (time.perf_counter() - start), "compiled": compiled}


def rejax_cartpole(target: float, limit: float, seed: int = 1, **config: Any) -> dict[str, Any]:
    """It keeps no training returns, so 128 fresh episodes score it after each iteration, off the clock."""
    import jax

    ppo, state, iterate, compiled = _rejax(seed, **config)
    score = jax.jit(lambda state: ppo.eval_callback(ppo, state, state.rng)[1].mean())
    seconds, arrived = 0.0, False
    while seconds < limit and not arrived:
        start = time.perf_counter()
        state = iterate(state)
        seconds += time.perf_counter() - start
        arrived = bool(score(state) >= target)
    return {"value": seconds, "steps": int(state.global_step), "arrived": arrived, "compiled": compiled}


class Race:
    """Makes gymnasium's Pendulum for a peer, and notes when the last 100 episodes of all its copies reach a mean."""

    def __init__(self, target: float, limit: float) -> None:
        self.target = target
        self.limit = limit
        self.restart()

    def restart(self) -> None:
        self.returns: deque[float] = deque(maxlen=100)
        self.episodes = 0
        self.arrived = False
        self.start = time.perf_counter()

    def env(self) -> Any:
        import gymnasium as gym

        race = self

        class Scored(gym.Wrapper):
            def reset(self, **options: Any) -> Any:
                self.score = 0.0
                return self.env.reset(**options)

            def step(self, action: Any) -> Any:
                result = self.env.step(2 * action)
                self.score += result[1]
                if result[3]:
                    race.returns.append(self.score)
                    race.episodes += 1
                    race.arrived = len(race.returns) == 100 and fmean(race.returns) >= race.target
                return result

        env = Scored(gym.make("Pendulum-v1", disable_env_checker=True))
        env.action_space = gym.spaces.Box(-1, 1, (1,))
        return env

    def goes_on(self) -> bool:
        return not self.arrived and time.perf_counter() - self.start < self.limit

    def result(self, compiled: float) -> dict[str, Any]:
        seconds = time.perf_counter() - self.start
        return {"value": seconds, "steps": 200 * self.episodes, "arrived": bool(self.arrived), "compiled": compiled}


def rltools_pendulum(target: float, limit: float, interval: int, seed: int = 1) -> dict[str, Any]:
    """Its defaults, which are made for Pendulum, but with one update for every `interval` steps and no evaluation."""
    from rltools import SAC

    race = Race(target, limit)
    intervals = {f"{part}_INTERVAL": interval for part in ("CRITIC_TRAINING", "ACTOR_TRAINING", "CRITIC_TARGET_UPDATE")}
    rates = {"OPTIMIZER_ALPHA": min(1e-3 * interval, 4e-3), "CRITIC_POLYAK": 1 - 0.005 * interval}
    sac = SAC(
        race.env, enable_evaluation=False, interface_name=f"every{interval}", STEP_LIMIT=200_000, **intervals, **rates
    )
    compiled, state = time.perf_counter() - race.start, sac.State(seed)
    race.restart()
    while race.goes_on() and not state.step():
        pass
    return race.result(compiled)


def sbx_pendulum(target: float, limit: float, interval: int, seed: int = 1) -> dict[str, Any]:
    """With 16 envs, RLtools' small networks, and the updates of each round in one compiled loop."""
    from sbx import SAC
    from stable_baselines3.common.vec_env import DummyVecEnv

    race = Race(target, limit)
    rates = {"learning_rate": min(1e-3 * interval, 4e-3), "tau": 0.005 * interval, "batch_size": 128}
    rounds = {"train_freq": 4, "gradient_steps": 64 // interval, "policy_delay": 2, "n_steps": 3}
    envs = DummyVecEnv([race.env] * 16)
    model = SAC("MlpPolicy", envs, policy_kwargs={"net_arch": [64, 64]}, seed=seed, **rates, **rounds)
    model.learn(256)  # These steps, and their few updates, are given free.
    compiled = time.perf_counter() - race.start
    race.restart()
    model.learn(10**6, lambda *scopes: race.goes_on(), reset_num_timesteps=False)
    return race.result(compiled)
