"""The newest episodes of envs that go at their own pace, chosen so that the fast ones count no more than the slow."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, takewhile
from typing import TypeAlias

Episode: TypeAlias = dict[str, float]


class Window:
    """An episode's age is counted in the steps of its own env, so it has the episodes that envs in step would give."""

    def __init__(self, size: int, earlier: Iterable[Episode]) -> None:
        self.size = size
        self.earlier = list(earlier)  # These are from envs that stepped together.
        self._by_slot: dict[int, deque[Episode]] = defaultdict(lambda: deque(maxlen=size))
        self._clocks: Mapping[int, int] = {}
        self._marks: Mapping[int, int] = {}

    def add(self, episodes: Iterable[Episode], clocks: Mapping[int, int]) -> list[Episode]:
        """Return the window, oldest first. `clocks` has each slot's steps so far, and each episode its "step"."""
        for episode in episodes:
            if "step" in episode:
                self._by_slot[int(episode["env"])].append(episode)
            else:
                self.earlier = [*self.earlier[-self.size :], episode]
        self._clocks = clocks

        def aged(slot: int) -> Iterator[tuple[float, Episode]]:
            return ((clocks[slot] - episode["step"], episode) for episode in reversed(self._by_slot[slot]))

        youngest = heapq.merge(*map(aged, self._by_slot), key=lambda pair: pair[0])
        reach = min(clocks.values())  # Only the fast envs have episodes that are older than this.
        own = [episode for _, episode in islice(takewhile(lambda pair: pair[0] < reach, youngest), self.size)]
        return [*self.earlier, *reversed(own)][-self.size :]

    def mark(self) -> None:
        self._marks = self._clocks

    def began_after_mark(self, episode: Episode) -> bool:
        return not self._marks or episode.get("step", 0) - episode["length"] >= self._marks.get(int(episode["env"]), 0)
