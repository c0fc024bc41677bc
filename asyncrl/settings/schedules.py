"""Settings that change over a run.

A setting KEY may have a schedule if a constant KEY_schedule goes with it. That holds values for evenly spaced moments
from the run's start to its end, and KEY itself then holds the largest of them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from asyncrl.settings.fields import Field, Settings, checked, constant, literal

SUFFIX = "_schedule"
MOMENTS = [percent / 100 for percent in range(101)]  # A function is read at these, since a checkpoint cannot hold it.


def schedule_of(key: str) -> Any:
    """Declare the constant that lets a setting have a schedule."""
    return constant((), f"Values of `{key}` at evenly spaced moments of the run, if it was given a schedule.", 0)


def with_schedules(values: Mapping[str, Any], fields: Mapping[str, Field]) -> Settings:
    """Move each list or function that is given for such a setting to its schedule. A plain number ends a schedule."""
    found = dict(values)
    for key in (key for key in values if f"{key}{SUFFIX}" in fields):
        value, name = literal(values[key]) if isinstance(values[key], str) else values[key], key + SUFFIX
        if callable(value):
            value = [float(value(moment)) for moment in MOMENTS]
        if isinstance(value, list | tuple) and value:
            found[name] = checked(f"each value of {key}", value, fields[name])
            found[key] = max(found[name])
        elif max(checked(name, values.get(name, ()), fields[name]), default=None) != value:
            found[name] = ()
    return found


def value_at(schedule: Sequence[float], progress: float) -> float:
    whole, part = divmod(min(progress, 1) * (len(schedule) - 1), 1)
    before, after = (schedule[min(int(whole) + step, len(schedule) - 1)] for step in (0, 1))
    return before + part * (after - before)


def scheduled(settings: Mapping[str, Any]) -> dict[str, Sequence[float]]:
    """Return the schedules among some settings, by the key that each of them moves."""
    keys = (key for key in settings if settings.get(key + SUFFIX))
    return {key: settings[key + SUFFIX] for key in keys}
