"""The history of `devit remap`, which maps the class names that banks and corrections use to the output's names.

Stored labels are never rewritten. Each is qualified by a `remap_index`: the first step of the history that applies to
it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from prototypes.annotations.structures import get_class_key
from prototypes.storage.schema import Record


class StoredLabel(NamedTuple):
    """A class name, and the index of the first `RemapStep` that applies to it."""

    name: str
    remap_index: int


class RemapStep(Record):
    """One invocation of `devit remap`.

    Attributes:
        mapping: The new name of each class that changes, or None if it is dropped. All entries apply at once.
        undoes: The index of the step that this one cancels. `mapping` is then that step's inverse, for the labels
            that were stored between the two.
    """

    mapping: dict[str, str | None]
    undoes: int | None = None

    def map_name(self, name: str) -> str | None:
        """Apply `mapping` to the class `name`, in any letter case."""
        if name in self.mapping:
            return self.mapping[name]
        key = get_class_key(name)
        return next((new_name for old_name, new_name in self.mapping.items() if get_class_key(old_name) == key), name)


def map_label(label: StoredLabel, steps: Sequence[RemapStep]) -> str | None:
    """Apply the history `steps` to `label`. Returns the class's current name, or None if it is dropped."""
    canceled_indices: set[int] = set()
    for index, step in enumerate(steps):
        if step.undoes is not None and step.undoes >= label.remap_index:
            canceled_indices.update((index, step.undoes))
    name = label.name
    for index in range(label.remap_index, len(steps)):
        new_name = name if index in canceled_indices else steps[index].map_name(name)
        if new_name is None:
            return None
        name = new_name
    return name


def make_undo_step(steps: Sequence[RemapStep]) -> RemapStep | None:
    """Make the step that cancels the last effective one of `steps`, or return None if there is none."""
    undone_indices = {step.undoes for step in steps}
    for index in reversed(range(len(steps))):
        if steps[index].undoes is None and index not in undone_indices:
            inverse = {new_name: name for name, new_name in reversed(steps[index].mapping.items()) if new_name}
            return RemapStep(mapping={**inverse}, undoes=index)
    return None
