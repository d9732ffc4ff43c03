"""Detect NaN and infinity in intermediate tensors, with one device-to-host transfer per checked block.

Comparisons with NaN are false, so thresholds and NMS would drop the affected candidates without an error.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_recorded_sums: ContextVar[list[Tensor] | None] = ContextVar("recorded_sums", default=None)


class NonFiniteError(RuntimeError):
    """The model produced NaN or infinity."""


def record_finite(*tensors: Tensor) -> None:
    """Add tensors to the enclosing `check_finite` block, without synchronizing. Outside one, this does nothing.

    Args:
        *tensors: Floating-point tensors on the model's device, all of whose values must be finite.
    """
    if (sums := _recorded_sums.get()) is not None:
        sums.extend(tensor.sum(dtype=torch.float32) for tensor in tensors)


@contextmanager
def collect_recorded_sums() -> Iterator[list[Tensor]]:
    """Yield the list that receives the sum of each tensor that the block passes to `record_finite`."""
    sums: list[Tensor] = []
    token = _recorded_sums.set(sums)
    try:
        yield sums
    finally:
        _recorded_sums.reset(token)


@contextmanager
def check_finite() -> Iterator[None]:
    """Check the tensors passed to `record_finite` when the block exits.

    Raises:
        NonFiniteError: A recorded tensor contains NaN or infinity. It replaces any exception from the block, which is
            then likely a consequence, such as an empty selection.
    """
    with collect_recorded_sums() as sums:
        try:
            yield
        finally:
            if sums and not torch.stack(sums).isfinite().all():
                raise NonFiniteError("features, scores or boxes contain NaN or infinity")
