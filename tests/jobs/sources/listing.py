"""Write, list and read collections, without labeling them."""

import uuid

import numpy as np
import pyarrow as pa

from jobs.sources import SourceSettings, open_image_source
from prototypes.storage import StoragePath


def write_tree(root, files):
    """Write `files`, a mapping of relative paths to bytes, below the `StoragePath` `root`."""
    for path, data in files.items():
        (root / path).write(data)


def open_collection(images, **settings):
    """Return the source for `images`, and its entries by path."""
    source = open_image_source(StoragePath.from_url(images), SourceSettings(**settings))
    table = pa.concat_tables(source.list_images(StoragePath(f"memory://indexes-{uuid.uuid4().hex}"), lambda: None))
    return source, {entry["path"]: entry for entry in table.to_pylist()}


def list_collection(images, **settings):
    """Return the entries of `images` by path, and the skipped counts."""
    source, entries = open_collection(images, **settings)
    return entries, source.skipped


def read_collection(images, **settings):
    """Return the content of each image of `images`, by path."""
    source, entries = open_collection(images, **settings)
    return {path: source.read_image(entry) for path, entry in entries.items()}


def make_frames(frame_count, seed=0):
    """Return `frame_count` distinct RGB arrays of shape [48, 64, 3]: a blocky texture that moves to the left."""
    blocks = np.random.default_rng(seed).integers(0, 256, (12, 16 + frame_count, 3), np.uint8)
    texture = blocks.repeat(4, axis=0).repeat(4, axis=1)
    return [np.ascontiguousarray(texture[:, index : index + 64]) for index in range(frame_count)]
