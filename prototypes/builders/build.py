"""`build_bank`: validate the arguments, read the annotations, and dispatch to the architecture's builder."""

import logging
from collections.abc import Sequence
from typing import Any

from devit_model.backends.device import DeviceConfig
from devit_model.config import ArchitectureName
from devit_model.errors import UserError
from prototypes.annotations.reading import Examples, Urls, read_annotations
from prototypes.annotations.selection import select_classes
from prototypes.bank.bank import Bank, load_bank
from prototypes.bank.models import DEFAULT_MODEL, Model, load_model
from prototypes.bank.write_access import check_output_file
from prototypes.builders.base import BankBuilder, BuildRequest
from prototypes.builders.devit_owl import DevitOwlBankBuilder
from prototypes.builders.devit_rpn import DevitRpnBankBuilder
from prototypes.builders.fm_fsod import FmFsodBankBuilder
from prototypes.builders.incremental import check_extendable, extend_bank
from prototypes.builders.names import build_text_bank, parse_descriptions
from prototypes.builders.settings import BuildSettings
from prototypes.images.bands import format_bands
from prototypes.images.tensors import get_min_decode_size
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import StoragePath, Url
from prototypes.support.cache import EncoderCache
from prototypes.support.dataset import SupportSet
from prototypes.unlabeled.collection import CollectionImage, select_diverse_sample

logger = logging.getLogger("devit")

UNLABELED_SAMPLE_SIZE = 150
BANK_BUILDERS: dict[ArchitectureName, type[BankBuilder]] = {
    "devit_owl": DevitOwlBankBuilder,
    "devit_rpn": DevitRpnBankBuilder,
    "fm_fsod": FmFsodBankBuilder,
}


def build_bank(
    examples: Examples = (),
    out: Url | None = None,
    *,
    model: Url | None = None,
    images: Url | None = None,
    negatives: Urls = (),
    classes: str | Sequence[str] = (),
    base: Bank | Url | None = None,
    names: str | Sequence[str] | None = None,
    base_data: Url | None = None,
    unlabeled: Sequence[CollectionImage] | None = None,
    use_masks: bool = True,
    progress: ProgressCallback = ignore_progress,
    cache: EncoderCache | None = None,
    **settings: Any,
) -> Bank:
    """Build a bank from annotated examples, from further examples and an earlier bank, or from class names.

    Args:
        examples: Directories, files or archives that an annotation tool exported. `devit.build_bank` also takes output
            directories of `label`, and reads their corrections.
        out: The bank file to write, if any. It is checked before the build starts.
        model: A model's name or file. Default: `devit-s`, or the model of `base`.
        images: The directory of the images, if the annotations come without them.
        negatives: Images that contain none of the classes, or annotations whose boxes are none of them.
        classes: The classes to take from `examples`. Default: all.
        base: A bank, or its file, to add `examples` and `negatives` to. Nothing is trained.
        names: Instead of examples, the classes' names, each optionally as `NAME=DESCRIPTION`. In a single string,
            commas separate them.
        base_data: A dataset of base classes, on which FM-FSOD is fitted as well. `bands` does not apply to it.
        unlabeled: Images of the collection, for self-training. `devit.build_bank` takes any source of `label`.
        use_masks: Whether the features of an example with a mask are averaged under that mask.
        progress: The progress callback. An exception that it raises cancels the build, and `out` is not written.
        cache: Retains the features of the example images for later builds in this process.
        **settings: The fields of `BuildSettings`.

    Returns:
        The bank. Its `validation_report.label_issues` lists boxes that may be mislabeled; the file omits them.

    Raises:
        UserError: If a setting or an example is invalid, or `out` cannot be written.
    """
    build_settings = validate_settings(BuildSettings, settings)
    if build_settings.target_precision and build_settings.target_recall:
        raise UserError("one threshold cannot be set for both; give --target-precision or --target-recall")
    if out is not None:
        check_output_file(StoragePath.from_url(out), "bank")

    if names is not None:
        if any(
            [examples, images, negatives, classes, base, base_data, unlabeled, _has_training_settings(build_settings)]
        ):
            raise UserError("--names uses no examples; combine it only with --out, --model and --bands")
        bank = build_text_bank(parse_descriptions(names), load_model(model or DEFAULT_MODEL), build_settings.bands)
    else:
        annotations = read_annotations(examples, images, negatives, allow_only_negatives=base is not None)
        if classes:
            annotations = select_classes(annotations, [classes] if isinstance(classes, str) else classes)
        base_bank = None
        if base is not None:
            base_bank, build_settings = _load_base_bank(base, model, build_settings)
        loaded_model = base_bank.model if base_bank else load_model(model or DEFAULT_MODEL)
        builder_class = _select_builder_class(loaded_model, build_settings, base_data)
        if unlabeled is not None and not (builder_class.supports_self_training and build_settings.fit):
            raise UserError("--unlabeled is for fitting devit-s, -b or -l; it cannot be used with --no-fit or --base")
        min_decode_size = get_min_decode_size(loaded_model.config)
        support_set = SupportSet(
            annotations,
            min_decode_size,
            objects_only=not builder_class.uses_background_images,
            bands=build_settings.bands,
            strict_bands=True,
            base_classes=[record.name for record in base_bank.classes] if base_bank else (),
        )
        for note in annotations.notes:
            logger.warning(note)
        request = BuildRequest(
            model=loaded_model,
            settings=build_settings,
            device_config=DeviceConfig.select(build_settings.precision, build_settings.device),
            support_set=support_set,
            base_set=SupportSet(read_annotations(base_data), min_decode_size, objects_only=True) if base_data else None,
            use_masks=use_masks,
            progress=progress,
            cache=cache or EncoderCache(max_bytes=0),
            base_tiling_config=base_bank.tiling_config if base_bank else None,
            unlabeled_images=() if unlabeled is None else _select_unlabeled_sample(unlabeled, progress),
        )
        builder = builder_class(request)
        bank = extend_bank(builder, base_bank) if base_bank else builder.build()
    if out is not None:
        bank.save(out)
    return bank


def _select_unlabeled_sample(images: Sequence[CollectionImage], progress: ProgressCallback) -> list[CollectionImage]:
    sample = select_diverse_sample(images, UNLABELED_SAMPLE_SIZE, progress)
    if not sample:
        raise UserError("--unlabeled: the collection has no readable image")
    return sample


def _has_training_settings(settings: BuildSettings) -> bool:
    return any([settings.effort, settings.target_precision, settings.target_recall])


def _load_base_bank(base: Bank | Url, model: Url | None, settings: BuildSettings) -> tuple[Bank, BuildSettings]:
    """Load `base`, and return it with the settings to extend it with."""
    if model is not None or settings.effort:
        raise UserError("--base keeps its bank's model, and trains nothing; omit --model and --effort")
    source = "the base bank" if isinstance(base, Bank) else str(StoragePath.from_url(base))
    base_bank = base if isinstance(base, Bank) else load_bank(base)
    check_extendable(base_bank, source)
    if settings.bands and settings.bands != base_bank.bands:
        raise UserError(f"{source}: was not built with --bands {format_bands(settings.bands)}; omit --bands")
    return base_bank, settings.model_copy(update={"fit": False, "bands": base_bank.bands})


def _select_builder_class(model: Model, settings: BuildSettings, base_data: Url | None) -> type[BankBuilder]:
    """Return the builder for the architecture of `model`, if it supports `settings` and `base_data`."""
    builder_class = BANK_BUILDERS[model.config.architecture]
    if settings.clustering != "mean" and not builder_class.supports_clustering:
        raise UserError(f"{model.record.name}: averages its examples; --clustering is for the authors' checkpoints")
    if base_data and not (builder_class.supports_base_data and settings.fit):
        raise UserError("--base-data is for fitting a bank with --model fm-fsod")
    return builder_class
