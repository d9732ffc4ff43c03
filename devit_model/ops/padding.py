"""Operations on padded batches, with which a GPU launches each kernel and synchronizes once per batch, not per image.

Images have different numbers of proposals and detections. Each image's row is padded to a common length, and a validity
mask marks the entries that are not padding.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from devit_model.ops.capacity import get_padded_length


def map_by_shape[Result](
    shapes: Iterable[Hashable], process_bucket: Callable[[list[int]], Sequence[Result]]
) -> list[Result]:
    """Process items in buckets of equal shape.

    Args:
        shapes: The shape, or any other bucket key, of each item.
        process_bucket: Receives the indices of one bucket's items, and returns one result for each.

    Returns:
        The results, in the order of `shapes`.
    """
    buckets = defaultdict(list)
    for index, shape in enumerate(shapes):
        buckets[shape].append(index)
    results: dict[int, Result] = {}
    for indices in buckets.values():
        results.update(zip(indices, process_bucket(indices), strict=True))
    return [results[index] for index in range(len(results))]


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select different entries for each image of a batch.

    Args:
        values: Shape [batch_size, length, ...].
        indices: Indices into the second dimension, shape [batch_size, index_count].

    Returns:
        Shape [batch_size, index_count, ...].
    """
    return values[torch.arange(values.shape[0], device=values.device)[:, None], indices]


def make_length_mask(lengths: Tensor, max_length: int) -> Tensor:
    """Create the validity mask of a padded batch.

    Args:
        lengths: Number of valid entries per image, shape [batch_size].
        max_length: Size of the padded dimension.

    Returns:
        Boolean tensor [batch_size, max_length], true where index < length.
    """
    return torch.arange(max_length, device=lengths.device) < lengths[:, None]


def compact_indices(mask: Tensor, name: str = "indices") -> tuple[Tensor, Tensor]:
    """List the true entries of each row of a mask.

    Args:
        mask: Boolean, shape [batch_size, length].
        name: The name of the padded dimension, for `get_padded_length`.

    Returns:
        The ascending indices [batch_size, padded_length], padded with the row's first index, and their validity mask.
    """
    true_counts = mask.sum(1)
    padded_length = get_padded_length(name, true_counts, mask.shape[1])
    indices = mask.byte().argsort(dim=1, descending=True, stable=True)[:, :padded_length]
    valid_mask = make_length_mask(true_counts, indices.shape[1])
    return indices.where(valid_mask, indices[:, :1]), valid_mask
