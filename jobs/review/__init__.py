"""Select images of a run, and export them for correction in an annotation tool."""

from jobs.review.job import review

__all__ = ["review"]
