"""Group near-duplicate images by their stored candidates, without reading any image.

Near-duplicates have their best candidates at the same positions, whether or not any is accepted. Each image gets a
binary signature: the signs of the random Fourier features of those candidates, summed. The Hamming distance of two
signatures estimates the angle between the two sets under a Gaussian kernel. Only images that are neighbors in one of
several orders are compared, so the time is O(n log n).
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

SIGNATURE_COLUMNS = ["image_id", "path", "sha256", "status", "width", "height", "candidates"]

_SIGNATURE_BITS = 512
_MAX_CANDIDATES = 32
_KERNEL_BANDWIDTH = 0.08  # As a fraction of the image's side.
_SCORE_EXPONENT = 0.25  # Keeps one confident object, as in product photographs, from deciding the whole signature.
_CHUNK_SIZE = 32  # Images. Their features fit in the CPU cache.
_WINDOW_SIZE = 4  # Each image is compared with this many successors in each order.
_HASH_TABLE_COUNT = 32

# The minimum cosine similarity of two images: those of equal size that are consecutive by path or id, and any others.
# A false match between consecutive images only makes a group slightly larger, so that threshold is low.
_CONSECUTIVE_SIMILARITY = 0.5
_GLOBAL_SIMILARITY = 0.8
# Images with few candidates often agree by chance, so they must agree more closely.
_MIN_RELIABLE_CANDIDATES = 8
_SPARSE_CONSECUTIVE_SIMILARITY = 0.8
_SPARSE_GLOBAL_SIMILARITY = 0.97

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class _SignatureTable:
    """The labeled images of a run, sorted by id."""

    ids: Indices
    path_order: Indices
    content_keys: Indices  # From the SHA-256.
    size_keys: Indices
    candidate_counts: Indices
    signatures: NDArray[np.uint64]  # [image_count, _SIGNATURE_BITS / 64]


def group_near_duplicates(tables: Iterable[pa.Table]) -> tuple[Indices, Indices]:
    """Find the connected components of the near-duplicate relation.

    Args:
        tables: Rows of `images/`, with the `SIGNATURE_COLUMNS`. Rows with the status `error` are ignored.

    Returns:
        The sorted image ids, and for each the number of its group.
    """
    images = _load_images(tables)
    if images is None:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    groups = np.arange(len(images.ids))
    for first, second in _find_pairs(images):
        groups = merge_groups(groups, first, second)
    return images.ids, groups


def compute_signatures(rows: pa.Table, class_indices: dict[str, int]) -> NDArray[np.uint64]:
    """Compute the signatures of labeled images.

    Args:
        rows: Rows of `images/`.
        class_indices: A number for each class name. Missing names are added.

    Returns:
        Packed bits, shape [image_count, _SIGNATURE_BITS / 64].
    """
    lists = pc.list_slice(rows["candidates"].combine_chunks(), 0, _MAX_CANDIDATES)  # They are stored best first.
    candidates = lists.flatten()
    row_indices = pc.list_parent_indices(lists).to_numpy()
    ranks = np.arange(len(row_indices)) - np.searchsorted(row_indices, row_indices)
    labels = candidates.field("label").dictionary_encode()
    label_indices = [class_indices.setdefault(name, len(class_indices)) for name in labels.dictionary.to_pylist()]
    sizes = np.column_stack([rows[name].to_numpy() for name in ("width", "height", "width", "height")])

    points = np.ones((len(rows), _MAX_CANDIDATES, 6), np.float32)  # x0, y0, x1, y1, class, and 1 for the phase.
    points[row_indices, ranks, :4] = candidates.field("box").flatten().to_numpy().reshape(-1, 4) / sizes[row_indices]
    points[row_indices, ranks, 4] = np.array(label_indices)[labels.indices.to_numpy()]
    weights = np.zeros((len(rows), 1, _MAX_CANDIDATES), np.float32)
    weights[row_indices, 0, ranks] = candidates.field("score").to_numpy().clip(min=0) ** _SCORE_EXPONENT

    bits = np.zeros((len(rows), _SIGNATURE_BITS), np.bool_)
    for start in range(0, len(rows), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        features = points[chunk] @ _make_frequencies()  # [images, candidates, bits]
        bits[chunk] = (weights[chunk] @ np.cos(features, out=features))[:, 0] > 0
    return np.packbits(bits, axis=1).view(np.uint64)


@cache
def _make_frequencies() -> NDArray[np.float32]:
    rng = np.random.RandomState(0)  # Unlike `default_rng`, its stream is the same in every NumPy version.
    box_frequencies = rng.normal(0, 1 / _KERNEL_BANDWIDTH, (4, _SIGNATURE_BITS))
    # With uniform frequencies, the kernel is 0 for any two different class numbers.
    class_frequencies_and_phases = rng.uniform(-np.pi, np.pi, (2, _SIGNATURE_BITS))
    return np.vstack([box_frequencies, class_frequencies_and_phases]).astype(np.float32)


def _load_images(tables: Iterable[pa.Table]) -> _SignatureTable | None:
    class_indices: dict[str, int] = {}
    parts = []
    signatures = []
    for table in tables:
        rows = table.filter(pc.equal(table["status"], "ok"))
        if not len(rows):
            continue
        ids_and_digests = zip(rows["image_id"].to_pylist(), rows["sha256"].to_pylist(), strict=True)
        widths, heights = (rows[name].fill_null(0).to_numpy().astype(np.int64) for name in ("width", "height"))
        columns = {
            "id": rows["image_id"],
            "path": rows["path"].cast(pa.large_string()),
            "content_key": [int(sha256[:15], 16) if sha256 else -image_id for image_id, sha256 in ids_and_digests],
            "size_key": widths << 32 | heights,
            "candidate_count": pc.list_value_length(rows["candidates"]).fill_null(0),
        }
        parts.append(pa.table(columns))
        signatures.append(compute_signatures(rows, class_indices))
    if not parts:
        return None
    unsorted = pa.concat_tables(parts)
    id_order = np.argsort(unsorted["id"].to_numpy())
    images = unsorted.take(id_order)
    return _SignatureTable(
        ids=images["id"].to_numpy(),
        path_order=pc.sort_indices(images["path"]).to_numpy().astype(np.int64),
        content_keys=images["content_key"].to_numpy(),
        size_keys=images["size_key"].to_numpy(),
        candidate_counts=images["candidate_count"].to_numpy(),
        signatures=np.concatenate(signatures)[id_order],
    )


def _find_pairs(images: _SignatureTable) -> Iterator[tuple[Indices, Indices]]:
    """Yield the indices of pairs of near-duplicates, in batches."""
    order = np.argsort(images.content_keys)
    is_identical = np.diff(images.content_keys[order]) == 0
    yield order[:-1][is_identical], order[1:][is_identical]

    max_distances = _get_max_distances(images, _CONSECUTIVE_SIMILARITY, _SPARSE_CONSECUTIVE_SIMILARITY)
    for order in (np.arange(len(images.ids)), images.path_order):
        first, second = _compare_neighbors(images, order, max_distances)
        has_equal_size = images.size_keys[first] == images.size_keys[second]
        yield first[has_equal_size], second[has_equal_size]

    # Locality-sensitive hashing: each table sorts by 32 bits of the signature, and similar images share a long prefix.
    max_distances = _get_max_distances(images, _GLOBAL_SIMILARITY, _SPARSE_GLOBAL_SIMILARITY)
    words = images.signatures.view(np.uint32)
    for table_index in range(_HASH_TABLE_COUNT):
        is_swapped, word_index = divmod(table_index, words.shape[1])
        keys = words[:, word_index].byteswap() if is_swapped else words[:, word_index]
        yield _compare_neighbors(images, np.argsort(keys, kind="stable"), max_distances)


def _get_max_distances(images: _SignatureTable, similarity: float, sparse_similarity: float) -> NDArray[np.int16]:
    """Convert cosine similarities to each image's maximum Hamming distance. An image without candidates gets -1."""
    similarities = np.where(images.candidate_counts >= _MIN_RELIABLE_CANDIDATES, similarity, sparse_similarity)
    distances = np.arccos(similarities) / np.pi * _SIGNATURE_BITS
    return np.where(images.candidate_counts > 0, distances, -1).astype(np.int16)


def _compare_neighbors(
    images: _SignatureTable, order: Indices, max_distances: NDArray[np.int16]
) -> tuple[Indices, Indices]:
    signatures = np.ascontiguousarray(images.signatures[order].T)  # [words, image_count]
    limits = max_distances[order]
    first_indices = []
    second_indices = []
    for offset in range(1, _WINDOW_SIZE + 1):
        distances = np.zeros(max(len(order) - offset, 0), np.int16)
        for words in signatures:
            distances += np.bitwise_count(words[:-offset] ^ words[offset:])
        first_limits = limits[:-offset]
        second_limits = limits[offset:]
        is_similar = distances <= np.minimum(first_limits, second_limits)
        first_indices.append(order[:-offset][is_similar])
        second_indices.append(order[offset:][is_similar])
    return np.concatenate(first_indices), np.concatenate(second_indices)


def merge_groups(groups: Indices, first: Indices, second: Indices) -> Indices:
    """Renumber the `groups` of all images so that the images at `first` and `second` share one, pair by pair."""
    from scipy.sparse import coo_array  # Importing it would slow every command.
    from scipy.sparse.csgraph import connected_components

    is_new = groups[first] != groups[second]
    if not is_new.any():
        return groups
    edges = groups[first[is_new]], groups[second[is_new]]
    graph = coo_array((np.ones(len(edges[0]), np.bool_), edges), shape=(len(groups), len(groups)))
    return connected_components(graph, directed=False)[1].astype(np.int64)[groups]
