"""What the diagnostics say about a run that has stalled or collapsed, and which setting to try."""

import statistics
from collections.abc import Collection, Mapping
from typing import Any

from asyncrl.runs.metrics import WINDOW, Metrics, Row


class Diagnosis:
    """Watches the rows of one attempt."""

    def __init__(self, metrics: Metrics, settings: Mapping[str, Any], info_keys: Collection[str]) -> None:
        self.metrics = metrics
        self.settings = settings
        self.info_keys = info_keys
        self.fresh = metrics.steps == 0
        self.first: Row = {}  # each figure's first value
        self.peak: Row = {}

    def add(self, row: Row) -> None:
        self.first = {key: value for key, value in row.items() if value is not None} | self.first
        if row["episodes"] >= WINDOW and row["mean_return"] >= self.peak.get("mean_return", row["mean_return"]):
            self.peak = row

    def unseen_keys(self) -> list[str]:
        """The `info` keys that were to be logged, and that no episode has had."""
        wanted = (*self.settings["info_last"], *self.settings["info_sum"])
        return [key for key in wanted if "mean_return" in self.first and f"info/{key}" not in self.first]

    def _trouble(self, row: Row) -> str:
        if self.first and not self.metrics.rewarded:
            return "No reward was ever seen. Try more entropy_weight or epsilon_steps, or a shaped reward."
        if row["reached_target"] or not self.peak:
            return ""
        first, peak, now = self.first["mean_return"], self.peak["mean_return"], row["mean_return"]
        noise = 0.4 * statistics.pstdev(episode["return"] for episode in self.metrics.recent)  # 4 standard errors
        if peak - now > max(2 * noise, (peak - first) / 2):
            return f"The return fell from {peak:.4g} at step {self.peak['steps']:,}; best.pt holds the best weights."
        if self.fresh and row["episodes"] >= 3 * WINDOW and now - first <= noise:
            return "The return has not risen."
        if self.settings["target_return"] is not None and self.peak["steps"] < row["steps"] / 2:
            return f"The return has not risen since step {self.peak['steps']:,}."
        return ""

    def advice(self, row: Row) -> list[str]:
        lines = [trouble] if (trouble := self._trouble(row)) else []
        known = {key: value for key, value in row.items() if value is not None} if trouble else {}
        lower_lr = f"lr={self.settings['lr'] / 3:.1g}"
        weight = self.settings.get("entropy_weight")
        gone = known["action_std"] < 0.03 if "action_std" in known else 0 <= known.get("entropy", -1) < 0.05
        if gone and weight is not None:
            lines.append(
                f"The entropy is gone, so it no longer explores: try --set entropy_weight={max(3 * weight, 0.01):g}."
            )
        if known.get("approx_kl", 0) > 0.05:
            lines.append(f"approx_kl is high ({row['approx_kl']:.2g}), so updates are too large: try --set {lower_lr}.")
        if known.get("explained_variance", 1) < 0:
            lines.append(
                "The critic predicts no better than a constant: try a lower gamma, or lstm if state is hidden."
            )
        if "action_mask" in self.info_keys:
            lines.append("The env's info has an action_mask that is not used: try --set mask=info:action_mask.")
        return lines
