import pytest

from devit_model.errors import UserError
from prototypes.annotations.selection import select_classes
from prototypes.annotations.structures import AnnotatedImage, Annotations, Instance
from prototypes.storage import StoragePath

CAT = Instance("1", "Cat", (0, 0, 10, 10))
DOG = Instance("2", "dog", (20, 0, 30, 10))
ANNOTATIONS = Annotations(
    StoragePath.from_url("pets.json"),
    ["Cat", "dog"],
    [
        AnnotatedImage("both.jpg", None, [CAT, DOG], complete=True),
        AnnotatedImage("dog.jpg", None, [DOG], complete=True),
        AnnotatedImage("empty.jpg", None, complete=True),
    ],
)


def test_other_classes_become_unannotated_and_their_images_are_not_background():
    selected = select_classes(ANNOTATIONS, ["cat "])
    assert selected.classes == ["Cat"]
    assert [(image.instances, image.complete) for image in selected.images] == [([CAT], True), ([], False), ([], True)]


def test_an_unknown_class_is_refused_with_the_known_ones():
    with pytest.raises(UserError, match="no box of the class 'bird'; its classes are Cat, dog"):
        select_classes(ANNOTATIONS, ["cat", "bird"])
