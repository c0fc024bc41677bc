"""What a run's callback has done to its envs, in order, so that new envs can be brought to the same task."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from asyncrl.core.changes import Change, Contents, contents_of
from asyncrl.runs.checkpoint import Checkpoint
from asyncrl.runs.plain import decode, encode, is_missing
from asyncrl.settings.fields import Settings

SETTER = re.compile(r"set(_|[A-Z]|$)")
BLANKS = {"None", "False", "0", "0.0", "''"}


@dataclass(eq=False)
class Entry:
    change: Change
    plain: Any  # The change's value, encoded.
    overwrites: bool  # What it leaves does not depend on the earlier changes to the same thing.
    paths: frozenset[str] = frozenset()  # A call was seen to change these of the envs' values.

    @property
    def subject(self) -> object:
        """Tell `set_param("wind", x)` from `set_param("mass", x)`, and `set_weight(0, x)` from `set_weight(1, x)`."""
        name, value, calls = self.change
        if not calls:
            return name
        values = [*value[0], *value[1].values()]
        keys = [x if isinstance(x, str) else list(x) if isinstance(x, Mapping) else None for x in values]
        return name, list(value[1]), keys, [x for x in values[:-1] if isinstance(x, int)]

    def replaces(self, old: "Entry") -> bool:
        return self.subject == old.subject and bool(not old.paths or old.paths & self.paths)


class Curriculum:
    """Keeps every change that still bears on the envs. Each `note` method returns whether the task is a new one.

    `stored` is what `state` has returned: each value under "INDEX CALLS NAME", or in older runs under its name.
    """

    def __init__(self, stored: Settings) -> None:
        self.entries = []
        for key, plain in stored.items():
            *numbers, name = key.split(" ", 2)
            calls = int(numbers[1]) if numbers else 0
            self.entries.append(Entry(Change(name, decode(plain), calls), plain, overwrites=not calls))

    @property
    def changes(self) -> list[Change]:
        return [entry.change for entry in self.entries]

    def state(self) -> Settings:
        return {f"{n} {each.change.calls} {each.change.name}": each.plain for n, each in enumerate(self.entries)}

    def note_attribute(self, name: str, value: object) -> bool:
        entry, repeated = self._entry(Change(name, value))
        self._add(entry)
        return not repeated

    def note_call(self, name: str, arguments: tuple[Any, Any], results: Sequence[object], effects: Contents) -> bool:
        """`effects` are the values that the call was seen to change. It may have changed others, in a simulator."""
        entry, repeated = self._entry(Change(name, arguments, 1))
        is_setter, values = bool(SETTER.match(name)), set(effects.values())
        is_question = not is_setter and any(result is not None for result in results)
        if not (effects or is_setter) and (is_question or (repeated and repeated.paths)):
            return False
        given = set(contents_of(arguments).values())
        only_clears = is_question and values <= BLANKS  # It hands over a count or a list, and starts another.
        entry.overwrites = is_setter or only_clears or (bool(values & given) and values <= given | BLANKS)
        entry.paths = frozenset(effects) | (repeated.paths if repeated else frozenset())
        if repeated and repeated is self.entries[-1] and not (entry.overwrites or repeated.overwrites):
            repeated.change = repeated.change._replace(calls=repeated.change.calls + 1)
        else:
            self._add(entry)
        return not only_clears and bool(not repeated or values & given or (effects and not is_setter))

    def _entry(self, change: Change) -> tuple[Entry, Entry | None]:
        """Return an entry with a copy of the value, and the last one on its subject if that had the same value."""
        plain = encode(change.value)
        if is_missing(value := decode(plain)):
            return Entry(change, plain, overwrites=True), None
        entry = Entry(change._replace(value=value), plain, overwrites=True)
        last = next((old for old in reversed(self.entries) if old.subject == entry.subject), None)
        return entry, last if last and last.plain == plain else None

    def _add(self, entry: Entry) -> None:
        """Drop what has been overwritten. A call may build on all before it, and a setter may read an attribute."""
        self.entries.append(entry)
        later: list[Entry] = []
        while self.entries and self.entries[-1].overwrites:
            old = self.entries.pop()
            rivals = later if old.change.calls else takewhile(lambda each: not each.change.calls, later)
            if not any(new.replaces(old) for new in rivals):
                later.insert(0, old)
        self.entries += later


def stored_changes(saved: Checkpoint, wanted: bool | None, same_task: bool) -> Settings:
    """Return the stored changes that are to be made again. Where that is in doubt, the user says if they are wanted."""
    stored = saved.get("attributes", {})
    changes = dict(zip(stored, Curriculum(stored).changes, strict=True))
    lost = {key: change.name for key, change in changes.items() if is_missing(change.value)}
    if wanted is None and stored:
        calls = sorted({change.name for change in changes.values() if change.calls})
        if lost:
            doubt = f"a run cannot store what it gave to {', '.join(sorted(set(lost.values())))}"
        elif not same_task:
            doubt = "these are other envs, or have other arguments"
        elif calls and saved.get("owner") == "other":
            doubt = f"this run is not known to be yours, and would call the env's {', '.join(calls)}"
        else:
            return stored
        raise ValueError(
            f"this run's callback had changed its envs, but {doubt}. Give --curriculum (curriculum=True) to repeat the "
            "changes that were stored, or --no-curriculum (curriculum=False) to take the envs as they are built."
        )
    return {key: plain for key, plain in stored.items() if wanted and key not in lost}
