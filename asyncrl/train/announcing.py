"""What a run says as it starts: its preset, its layout, and the settings that were given in vain."""

import sys
import warnings
from collections.abc import Collection, Iterable

from asyncrl.algos.algorithm import Algorithm
from asyncrl.algos.foreign import translation
from asyncrl.core.spaces import image_of
from asyncrl.nets.distributions import Gaussian
from asyncrl.nets.layers import MLP, Ensemble
from asyncrl.settings.fields import Settings
from asyncrl.settings.resolve import is_stored, unused_settings
from asyncrl.train.layout import Layout
from asyncrl.train.league import League
from asyncrl.train.setup import Setup


def announce(league: League, layout: Layout, sources: Iterable[Collection[str]]) -> None:
    """`sources` hold the settings that the user has given."""
    setup, lineup = league.setup, league.setup.lineup
    first = next(iter(setup.teams.values()))
    lines = [f"{setup.run.algo.rpartition(':')[2]} with the {setup.run.preset} preset ({first.preset_reason})"]
    if lineup and (len(lineup.teams) > 1 or lineup.pool):
        lines.append(lineup.describe())
    for name, team in setup.teams.items():
        if team.settings["preset"] != setup.run.preset:
            lines.append(f"{name} has the {team.settings['preset']} preset ({team.preset_reason})")
    lines.append(str(layout))
    if layout.pace == "own":
        why = "as the settings say" if "pace" in setup.chosen else setup.timing.unevenness or "they wait"
        lines.append(f"each env goes at its own pace ({why})")
    elif layout.pace == "watched":
        lines.append("the envs step together (their steps look even)")
    if departures := league.first.departures(setup.settings):
        lines.append(f"unlike the published algorithm, this has {', '.join(departures)}")
    for line in lines:
        print(f"asyncrl: {line}", file=sys.stderr)

    unused = [_unused(setup, layout, setup.teams[name].settings, agent) for name, agent in league.agents.items()]
    for key in (key for source in sources if not is_stored(source) for key in source):
        if all(key in each for each in unused):
            warnings.warn(f"the setting {key} has no effect here: {unused[0][key]}{translation(key)}", stacklevel=2)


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
        "cnn": agent.policy.encoder.cnns,
        "gaussian": any(isinstance(module, Gaussian) for module in agent.modules()),
    }
    unused = unused_settings(setup.algorithm, settings, [part for part, found in has.items() if found])
    if settings["learners"] > 1 and not layout.processes:
        unused.setdefault("learners", layout.reason)
    if layout.pace == "together" and not layout.workers and not layout.processes:
        unused["pace"] = "workers=0 keeps the whole run in one process"
    return unused
