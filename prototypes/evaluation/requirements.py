"""The minimum precision and recall that `eval` and `audit` can require of every class."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from prototypes.storage.schema import Record


class QualityRequirements(Record):
    """The keywords `min_precision` and `min_recall`. None requires nothing."""

    min_precision: float | None = Field(None, ge=0, le=1)
    min_recall: float | None = Field(None, ge=0, le=1)

    def find_evaluation_failures(self, metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Check each class's defined box precision and recall in `metrics`, the result of `compute_metrics`."""
        failures = []
        for class_name, row in metrics["per_class"].items():
            values = {name: row[name] for name in ("precision", "recall") if row[name] is not None}
            failures += self.find_failures(class_name, values)
        return failures

    def find_failures(self, class_name: str, values: dict[str, float | None]) -> list[dict[str, Any]]:
        """Check one class.

        Args:
            class_name: The class.
            values: Its `precision` and `recall`. A missing key is not checked. None, an unknown value, fails.

        Returns:
            For each unmet requirement, its `class`, `metric`, `value` and `minimum`.
        """
        minimums = {"precision": self.min_precision, "recall": self.min_recall}
        return [
            {"class": class_name, "metric": metric_name, "value": value, "minimum": minimum}
            for metric_name, value in values.items()
            if (minimum := minimums[metric_name]) and (value is None or value < minimum)
        ]
