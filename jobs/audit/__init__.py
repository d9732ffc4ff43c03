"""Estimate the quality of a run's model labels from a random sample of corrected images."""

from jobs.audit.job import audit
from jobs.audit.thresholds import select_thresholds

__all__ = ["audit", "select_thresholds"]
