"""Sample a uniform pool of a collection's images, in memory that is bounded by the pool."""

import heapq
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any

from jobs.runtime.cluster import connect_to_ray
from jobs.sources.factory import open_image_source
from jobs.sources.settings import SourceSettings
from prototypes.distillation.sample_store import make_key
from prototypes.images.bands import Bands
from prototypes.images.decoding import DecodedImage, decode_image
from prototypes.storage import StoragePath
from prototypes.unlabeled.collection import CollectionImage

type Row = Mapping[str, Any]


def sample_source(
    images: StoragePath, settings: SourceSettings, work_directory: StoragePath, bands: Bands | None, pool_size: int
) -> list[CollectionImage]:
    """Sample images without labels.

    Args:
        images: Any source of `label`.
        settings: How to read it.
        work_directory: Caches the indexes of archives, and is not part of the collection.
        bands: The band selection for decoding.
        pool_size: The maximum number of images.

    Returns:
        The same images on every call, if the collection is unchanged.
    """
    source = open_image_source(images, settings, work_directory)

    def read_image(entry: Row, min_decode_size: int | None) -> DecodedImage:
        return decode_image(source.read_image(entry), min_decode_size, bands)

    with ExitStack() as stack:
        tables = source.list_images(work_directory / "archives", lambda: stack.enter_context(connect_to_ray()))
        entries = sample_rows((entry for table in tables for entry in table.to_pylist()), pool_size)
    return [CollectionImage(entry["path"], partial(read_image, entry)) for entry in entries]


def sample_rows(rows: Iterable[Row], count: int) -> list[Row]:
    """Select the `count` rows whose paths have the smallest hashes, in their original order, which reads fastest."""
    selected_rows = heapq.nsmallest(count, enumerate(rows), key=lambda item: make_key(item[1]["path"]))
    return [row for _, row in sorted(selected_rows, key=itemgetter(0))]
