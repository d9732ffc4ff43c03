"""Image collections: a directory of images and videos; tar, zip or Parquet files; or a manifest of URIs."""

from jobs.sources.directory import list_image_paths
from jobs.sources.factory import open_image_source
from jobs.sources.members.locators import ImageEntry
from jobs.sources.settings import SourceSettings
from jobs.sources.source import ImageSource

__all__ = ["ImageEntry", "ImageSource", "SourceSettings", "list_image_paths", "open_image_source"]
