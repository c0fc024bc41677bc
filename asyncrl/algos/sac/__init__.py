"""Soft actor-critic. `sac.py` has the algorithm, and `fused.py` its twin on the native kernel."""

from asyncrl.algos.sac.sac import SAC

__all__ = ["SAC"]
