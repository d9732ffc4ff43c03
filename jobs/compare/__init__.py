"""Compare the labels of two runs over the same images."""

from jobs.compare.job import compare

__all__ = ["compare"]
