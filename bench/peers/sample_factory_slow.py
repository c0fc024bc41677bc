"""Trains Sample Factory on the slow simulators. It runs in that library's own environment."""

import sys
from functools import partial

from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import run_rl

from bench import slow_envs


def build(delays: str, *args: object, **kwargs: object) -> object:
    return slow_envs.make("signs", delays)


if __name__ == "__main__":
    register_env("slow", partial(build, sys.argv.pop(1)))
    run_rl(parse_full_cfg(parse_sf_args()[0]))
