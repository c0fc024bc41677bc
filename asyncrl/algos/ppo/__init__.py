"""Proximal policy optimization. `ppo.py` has the algorithm, and `fused.py` its twin on the native kernel."""

from asyncrl.algos.ppo.ppo import PPO

__all__ = ["PPO"]
