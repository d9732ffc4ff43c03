"""Write a run's labels in the formats that training and annotation tools read."""

from jobs.export.job import export, write_export

__all__ = ["export", "write_export"]
