"""Fill a sample store: the examples, unrelated images, and a diverse sample of the collection with pseudo-labels."""

from collections.abc import Callable, Sequence

import torch

from devit_model.errors import UserError
from prototypes.annotations.structures import get_class_key
from prototypes.distillation.sample_store import SampleStore, Split, make_key
from prototypes.distillation.settings import MIN_SAMPLE_SIZE
from prototypes.distillation.unrelated import UNRELATED_IMAGE_NAMES, read_unrelated_image
from prototypes.images.decoding import DecodedImage
from prototypes.inference.detector import Detector
from prototypes.progress import ProgressCallback, track_progress
from prototypes.support.dataset import SupportSet
from prototypes.unlabeled.collection import UNTILED_DECODE_SIZE, CollectionImage, select_diverse_sample
from prototypes.unlabeled.pseudo_labels import Targets, convert_support_image, make_human_targets, make_pseudo_labels

_VALIDATION_INTERVAL = 5  # One sampled image in this many is held out,
_MAX_VALIDATION_COUNT = 150  # up to this number.


class SampleLabeler:
    """Writes the images that `store` lacks, with the labels of `teacher`."""

    def __init__(self, teacher: Detector, store: SampleStore, progress: ProgressCallback) -> None:
        self._teacher = teacher
        self._store = store
        self._progress = progress
        self._thresholds = {record.name: record.threshold for record in teacher.bank.classes}
        tiling_config = teacher.bank.tiling_config
        self._tile_size = tiling_config.tile if tiling_config else None

    def add_examples(self, examples: SupportSet) -> None:
        """Store the annotated `examples`. What the teacher detects beside their boxes is ignored in training.

        Raises:
            UserError: If they have a class that the teacher lacks.
        """
        indices_by_key = {get_class_key(name): index for index, name in enumerate(self._thresholds)}
        if unknown_names := [name for name in examples.classes if get_class_key(name) not in indices_by_key]:
            raise UserError(f"{examples.source}: has classes that the bank lacks: {', '.join(unknown_names)}")
        class_indices = [indices_by_key[get_class_key(name)] for name in examples.classes]
        stored_keys = self._store.list_keys("human")
        for index in track_progress(range(len(examples)), len(examples), "Reading the examples", self._progress):
            key = make_key(f"example {index}")
            if key not in stored_keys:
                example = examples[index]
                targets = convert_support_image(example, class_indices)
                if not example.complete:
                    targets = targets.add_ignore_regions(self._predict_targets(example.image))
                self._store.write("human", key, example.image, targets, self._tile_size)

    def add_unrelated_images(self) -> None:
        """Store images of other domains as background, except where the teacher detects one of its classes."""
        stored_keys = self._store.list_keys("unrelated")
        names = [name for name in UNRELATED_IMAGE_NAMES if make_key(name) not in stored_keys]
        for name in track_progress(names, len(names), "Checking unrelated images", self._progress):
            image = read_unrelated_image(name)
            predicted = self._predict_targets(image)
            targets = make_human_targets(torch.zeros(0, 4), []).add_ignore_regions(predicted[predicted.labels >= 0])
            self._store.write("unrelated", make_key(name), image, targets, None)

    def add_collection_sample(
        self, images: Sequence[CollectionImage], sample_size: int, has_time: Callable[[], bool]
    ) -> None:
        """Store every corrected image, and a diverse sample of the others.

        Args:
            images: The images to sample from. Unreadable ones are skipped.
            sample_size: The maximum number of uncorrected images.
            has_time: Called before each image beyond `MIN_SAMPLE_SIZE`. Sampling ends when it returns false.

        Raises:
            UserError: If fewer than `MIN_SAMPLE_SIZE` different images are readable.
        """
        splits: tuple[Split, ...] = ("human", "pseudo", "validation")
        stored_keys = set().union(*map(self._store.list_keys, splits))
        for image in images:
            if image.is_corrected and make_key(image.name) not in stored_keys:
                self._add_collection_image("human", image)
        uncorrected_images = [image for image in images if not image.is_corrected]
        sample = select_diverse_sample(uncorrected_images, sample_size, self._progress)
        if len(sample) < MIN_SAMPLE_SIZE:
            raise UserError(
                f"the collection has {len(sample)} different, readable, uncorrected images, and distillation needs "
                f"{MIN_SAMPLE_SIZE}; label so few with the bank itself"
            )
        for index, image in enumerate(track_progress(sample, len(sample), "Labeling a sample", self._progress)):
            if make_key(image.name) in stored_keys:
                continue
            if index >= MIN_SAMPLE_SIZE and not has_time():
                break
            validation_index, remainder = divmod(index, _VALIDATION_INTERVAL)
            is_held_out = remainder == 0 and validation_index < _MAX_VALIDATION_COUNT
            self._add_collection_image("validation" if is_held_out else "pseudo", image)

    def _add_collection_image(self, split: Split, image: CollectionImage) -> None:
        decoded_image = image.read(None if self._tile_size else UNTILED_DECODE_SIZE)
        targets = image.targets or self._predict_targets(decoded_image)
        self._store.write(split, make_key(image.name), decoded_image, targets, self._tile_size)

    def _predict_targets(self, image: DecodedImage) -> Targets:
        return make_pseudo_labels(self._teacher.candidates([image])[0], self._thresholds)
