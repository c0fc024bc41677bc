"""What a run says as it starts: its preset, its layout, and the settings that were given in vain."""

import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

from asyncrl.algos.algorithm import Algorithm
from asyncrl.algos.foreign import translation
from asyncrl.core.log import logger
from asyncrl.core.spaces import image_of
from asyncrl.nets.distributions import Gaussian
from asyncrl.nets.layers import MLP, Ensemble
from asyncrl.settings.fields import Settings
from asyncrl.settings.resolve import is_stored, unused_settings
from asyncrl.train.layout import Layout
from asyncrl.train.league import League
from asyncrl.train.setup import Setup


def announce(league: League, layout: Layout, sources: Iterable[Collection[str]], folder: Path | None) -> list[str]:
    """Log one line, and then the reasons, which are returned too. `sources` hold the settings that the user gave."""
    setup, lineup, run = league.setup, league.setup.lineup, league.setup.run
    goal = f", until the env's reward threshold of {run.target_return:g}" if run.default_target else ""
    place = f", in {folder}" if folder else ""
    logger.info(f"{run.algo.rpartition(':')[2]} with the {run.preset} preset, {layout}{goal}{place}")
    lines = [f"the preset is {run.preset} ({next(iter(setup.teams.values())).preset_reason})"]
    if lineup and (len(lineup.teams) > 1 or lineup.pool):
        lines.append(lineup.describe())
    for name, team in setup.teams.items():
        if team.settings["preset"] != setup.run.preset:
            lines.append(f"{name} has the {team.settings['preset']} preset ({team.preset_reason})")
    lines.append(f"the layout is {layout} ({layout.reason})")
    if layout.pace == "own":
        why = "as the settings say" if "pace" in setup.chosen else setup.timing.unevenness or "they wait"
        lines.append(f"each env goes at its own pace ({why})")
    elif layout.pace == "watched":
        lines.append("the envs step together (their steps look even)")
    if departures := league.first.departures(setup.settings):
        lines.append(f"unlike the published algorithm, this has {', '.join(departures)}")
    for line in lines:
        logger.debug(line)

    unused = unused_in(league, layout)
    for key in (key for source in sources if not is_stored(source) for key in source if key in unused):
        warnings.warn(f"the setting {key} has no effect here: {unused[key]}{translation(key)}", stacklevel=2)
    return lines


def unused_in(league: League, layout: Layout) -> dict[str, str]:
    """Return each setting that has no effect on any team, with the reason."""
    setup = league.setup
    first, *others = (
        _unused(setup, layout, setup.teams[name].settings, agent) for name, agent in league.agents.items()
    )
    return {key: reason for key, reason in first.items() if all(key in each for each in others)}


def _unused(setup: Setup, layout: Layout, settings: Settings, agent: Algorithm) -> dict[str, str]:
    context = agent.context
    has = {
        "atari": setup.envs.atari,
        "game": setup.probe.traits.names,
        "trainer": not setup.is_hogwild,
        "no learners": setup.is_hogwild or not layout.processes,
        "gpu": layout.device != "cpu",
        "replay": context.replays,
        "optimizer": context.optimizers,
        "image": any(image_of(leaf, "shorter") for leaf in context.observation_space.units),
        "mlp": agent.policy.network is None or any(isinstance(x, MLP | Ensemble) for x in agent.modules()),
        "critic": context.networks.has_critic,
        "cnn": agent.policy.encoder.cnns,
        "gaussian": any(isinstance(module, Gaussian) for module in agent.modules()),
    }
    unused = unused_settings(setup.algorithm, settings, [part for part, found in has.items() if found])
    if settings["learners"] > 1 and not layout.processes:
        unused.setdefault("learners", layout.reason)
    if layout.pace == "together" and not layout.workers and not layout.processes:
        unused["pace"] = "workers=0 keeps the whole run in one process"
    return unused
