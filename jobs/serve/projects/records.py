"""The content of a project's JSON file, and its edits. Each edit returns a new record."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import Field

from devit_model.errors import UserError
from jobs.serve.annotation import ImageAnnotation
from jobs.serve.errors import ConflictError, NotFoundError
from prototypes.annotations.structures import NEGATIVE, get_class_key
from prototypes.storage.schema import Record

# Each edit rewrites the file, so these limits bound the time of an edit.
MAX_PROJECT_IMAGES = 1000
MAX_PROJECT_BOXES = 20_000
MAX_PROJECT_CLASSES = 1000


class ProjectImage(Record):
    """An uploaded image and its boxes."""

    id: str  # Derived from the file's content.
    name: str  # The name under which it was uploaded.
    file_name: str  # In the directory of the project's images.
    width: int
    height: int
    annotation: ImageAnnotation = Field(default_factory=ImageAnnotation)


class BoxWarning(Record):
    """A build's doubt about one example."""

    image_id: str
    box_id: str
    message: str


class ProjectBuild(Record):
    """The latest successful build of a project's bank."""

    examples_revision: int  # Of the project, when the build started.
    is_fitted: bool
    thresholds: dict[str, float]  # As calibrated.
    warnings: list[BoxWarning]
    notes: list[str]


class Project(Record):
    """A project, without the image files."""

    format_version: Literal[1] = 1
    classes: list[str] = Field(default_factory=list)
    images: list[ProjectImage] = Field(default_factory=list)
    examples_revision: int = 0  # Increases with each change that affects a build.
    thresholds: dict[str, float] = Field(default_factory=dict)  # Those that the user set, by the bank's class.
    build: ProjectBuild | None = None

    def get_image(self, image_id: str) -> ProjectImage:
        """Get the image `image_id`, or raise `NotFoundError`."""
        for image in self.images:
            if image.id == image_id:
                return image
        raise NotFoundError(f"the project has no image {image_id}; it may have been deleted")

    def add_image(self, image: ProjectImage) -> Self:
        """Append `image`, unless the project has an image with the same content."""
        if any(other.id == image.id for other in self.images):
            return self
        if len(self.images) >= MAX_PROJECT_IMAGES:
            raise UserError(f"a project holds at most {MAX_PROJECT_IMAGES:,} images")
        return self.model_copy(update={"images": [*self.images, image]})

    def remove_image(self, image_id: str, revision: int) -> Self:
        """Remove the image `image_id`, if its annotation still has `revision`."""
        image = self._get_unchanged_image(image_id, revision)
        images = [other for other in self.images if other is not image]
        if image.annotation.boxes or image.annotation.complete:
            return self._change_examples(images=images)
        return self.model_copy(update={"images": images})

    def annotate_image(self, image_id: str, annotation: ImageAnnotation) -> Self:
        """Replace an image's annotation, and add the classes that are new in it.

        Args:
            image_id: The image.
            annotation: The new boxes, with the revision that they replace.

        Returns:
            The project, in which the image has the next revision.

        Raises:
            ConflictError: The image has another revision.
            UserError: A box lies outside the image, or a limit is exceeded.
        """
        image = self._get_unchanged_image(image_id, annotation.revision)
        annotation.check_bounds(image.width, image.height)
        other_box_count = sum(len(other.annotation.boxes) for other in self.images if other is not image)
        if other_box_count + len(annotation.boxes) > MAX_PROJECT_BOXES:
            raise UserError(f"a project holds at most {MAX_PROJECT_BOXES:,} boxes")
        project = self.add_classes(box.label for box in annotation.boxes if box.label != NEGATIVE)
        spellings = {get_class_key(name): name for name in [*project.classes, NEGATIVE]}
        labels = {box.label: spellings[get_class_key(box.label)] for box in annotation.boxes}
        new_image = _relabel_image(image.model_copy(update={"annotation": annotation}), labels)
        return project._change_examples(images=[new_image if other is image else other for other in self.images])

    def add_classes(self, names: Iterable[str]) -> Self:
        """Append those of `names` that differ from the project's classes in more than letter case."""
        spellings: dict[str, str] = {}
        for name in dict.fromkeys([*self.classes, *names]):
            spellings.setdefault(get_class_key(name), name)
        if len(spellings) > MAX_PROJECT_CLASSES:
            raise UserError(f"a project has at most {MAX_PROJECT_CLASSES:,} classes")
        return self.model_copy(update={"classes": list(spellings.values())})

    def replace_class(self, name: str, new_name: str | None) -> Self:
        """Rename the class `name` to `new_name`; or, if that is None, remove the class and its boxes."""
        if name not in self.classes:
            raise NotFoundError(f"the project has no class {name!r}")
        other_keys = {get_class_key(other) for other in self.classes if other != name}
        if new_name and get_class_key(new_name) in other_keys:
            raise ConflictError(f"the class {new_name!r} exists")
        classes = [new_name if other == name else other for other in self.classes]
        images = [
            _relabel_image(image, {name: new_name})
            if any(box.label == name for box in image.annotation.boxes)
            else image
            for image in self.images
        ]
        if images == self.images:
            return self.model_copy(update={"classes": list(filter(None, classes))})
        return self._change_examples(classes=list(filter(None, classes)), images=images)

    def record_build(self, build: ProjectBuild) -> Self:
        """Record `build`. Fitting changes the scale of the scores, so only training-free builds keep set thresholds."""
        keeps_scale = self.build is not None and not (self.build.is_fitted or build.is_fitted)
        thresholds = {name: value for name, value in self.thresholds.items() if name in build.thresholds}
        return self.model_copy(update={"build": build, "thresholds": thresholds if keeps_scale else {}})

    def set_thresholds(self, thresholds: Mapping[str, float]) -> Self:
        """Record `thresholds`, by class. A value that equals the calibrated one removes the class's setting."""
        calibrated = self.build.thresholds if self.build else {}
        merged = self.thresholds | dict(thresholds)
        return self.model_copy(
            update={"thresholds": {name: value for name, value in merged.items() if value != calibrated.get(name)}}
        )

    def _get_unchanged_image(self, image_id: str, revision: int) -> ProjectImage:
        image = self.get_image(image_id)
        if image.annotation.revision != revision:
            raise ConflictError(
                f"{image.name} was changed elsewhere: its revision is {image.annotation.revision}, not {revision}"
            )
        return image

    def _change_examples(self, **fields: Any) -> Self:
        return self.model_copy(update=fields | {"examples_revision": self.examples_revision + 1})


def _relabel_image(image: ProjectImage, labels: Mapping[str, str | None]) -> ProjectImage:
    """Give `image` its next revision, with each label in `labels` replaced. A label of None removes its boxes."""
    annotation = image.annotation
    boxes = [
        box.model_copy(update={"label": label})
        for box in annotation.boxes
        if (label := labels.get(box.label, box.label))
    ]
    annotation = annotation.model_copy(update={"boxes": boxes, "revision": annotation.revision + 1})
    return image.model_copy(update={"annotation": annotation})
