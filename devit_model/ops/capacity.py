"""Choose the length of a padded dimension: from the data, or from a fixed capacity.

By default a padded dimension is as long as the batch's longest row, which the host must read from the device. Inside
`use_static_shapes`, it has a fixed capacity, and no shape depends on a tensor's values. A row that does not fit is
truncated and recorded as an overflow, so that the caller can discard the result.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

Capacities = Mapping[str, int]  # The length of each padded dimension, by name.

_static_state: ContextVar[tuple[Capacities, list[Tensor]] | None] = ContextVar("static_state", default=None)
_recorded_lengths: ContextVar[dict[str, int] | None] = ContextVar("recorded_lengths", default=None)


@contextmanager
def use_static_shapes(capacities: Capacities) -> Iterator[list[Tensor]]:
    """Give padded dimensions their fixed `capacities`, and yield the list that receives boolean overflow scalars."""
    overflow_flags: list[Tensor] = []
    token = _static_state.set((capacities, overflow_flags))
    try:
        yield overflow_flags
    finally:
        _static_state.reset(token)


@contextmanager
def record_lengths(max_lengths: dict[str, int]) -> Iterator[None]:
    """Update `max_lengths` with the largest data-dependent length of each padded dimension in the block."""
    token = _recorded_lengths.set(max_lengths)
    try:
        yield
    finally:
        _recorded_lengths.reset(token)


def has_static_shapes() -> bool:
    """Return whether the caller is inside `use_static_shapes`."""
    return _static_state.get() is not None


def get_capacity(name: str, max_length: int) -> int:
    """Return the capacity of the dimension `name`, from 1 to `max_length`. Only valid inside `use_static_shapes`."""
    state = _static_state.get()
    assert state is not None
    capacities, _ = state
    return min(max_length, max(1, capacities.get(name, 0)))


def record_overflow(mask: Tensor) -> None:
    """Invalidate the result of the enclosing `use_static_shapes` block, if there is one, where `mask` is true."""
    if (state := _static_state.get()) is not None:
        _, overflow_flags = state
        overflow_flags.append(mask.any())


def record_length(name: str, length: int) -> None:
    """Report to the enclosing `record_lengths` block, if there is one, that the dimension `name` needed `length`."""
    if (max_lengths := _recorded_lengths.get()) is not None:
        max_lengths[name] = max(length, max_lengths.get(name, 0))


def get_padded_length(name: str, lengths: Tensor, max_length: int) -> int:
    """Choose the length of a padded dimension. Outside `use_static_shapes`, this synchronizes with the device.

    Args:
        name: Identifies the dimension in `Capacities`.
        lengths: The number of valid entries per image, shape [batch_size].
        max_length: The number of entries that exist. A larger value in `lengths` is not an overflow.

    Returns:
        The capacity, or else the maximum of `lengths`. It is at most `max_length`.
    """
    if not has_static_shapes():
        length = min(max_length, int(lengths.max()))
        record_length(name, length)
        return length
    capacity = get_capacity(name, max_length)
    if capacity < max_length:
        record_overflow(lengths > capacity)
    return capacity
