"""One self-contained HTML page about a run."""

from jobs.report.job import report

__all__ = ["report"]
