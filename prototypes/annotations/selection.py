"""Restrict annotations to some of their classes."""

from collections.abc import Sequence
from dataclasses import replace

from devit_model.errors import UserError
from prototypes.annotations.structures import AnnotatedImage, Annotations, get_class_key

_MAX_LISTED_CLASSES = 20  # In an error message.


def select_classes(annotations: Annotations, class_names: Sequence[str]) -> Annotations:
    """Keep only the objects of some classes.

    Args:
        annotations: Annotations with normalized class names.
        class_names: The classes to keep, in any letter case.

    Returns:
        The annotations, as if the other objects had not been annotated. An image with only such objects is not
        complete, so a build skips it.

    Raises:
        UserError: If one of `class_names` has no object.
    """
    names_by_key = {get_class_key(name): name for name in annotations.count_objects()}
    for name in class_names:
        if get_class_key(name) not in names_by_key:
            listed_names = ", ".join(list(names_by_key.values())[:_MAX_LISTED_CLASSES]) or "none"
            raise UserError(f"{annotations.source}: has no box of the class {name!r}; its classes are {listed_names}")
    selected_names = {names_by_key[get_class_key(name)] for name in class_names}

    def select_instances(image: AnnotatedImage) -> AnnotatedImage:
        instances = [instance for instance in image.instances if instance.label in selected_names]
        is_complete = image.complete and (bool(instances) or not image.instances)
        return replace(image, instances=instances, complete=is_complete)

    return replace(
        annotations,
        classes=[name for name in annotations.classes if name in selected_names],
        images=[select_instances(image) for image in annotations.images],
    )
