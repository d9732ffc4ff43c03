"""`devit.build_bank`, which also takes the corrections of output directories as examples, and any source of images."""

import logging
import os
from dataclasses import replace
from functools import wraps
from tempfile import TemporaryDirectory
from typing import Any

from jobs.corrections.examples import is_output_directory, read_corrected_examples
from jobs.output.directory import OutputDirectory
from jobs.sources.sampling import sample_source
from jobs.sources.settings import SourceSettings
from prototypes.annotations.reading import Examples, Urls
from prototypes.annotations.structures import Annotations, get_class_key
from prototypes.bank.bank import Bank
from prototypes.builders import build
from prototypes.builders.settings import BuildSettings
from prototypes.settings import validate_settings
from prototypes.storage import StoragePath, Url
from prototypes.unlabeled.collection import POOL_SIZE_RATIO

logger = logging.getLogger("devit")


def resolve_examples(examples: Urls, images: Url | None) -> Examples:
    """Replace each output directory among `examples` by its corrections.

    Args:
        examples: Annotation exports and output directories of `label`.
        images: The directory of the images of the exports or, if there are none, of the moved collection.

    Returns:
        The argument `examples` of `read_annotations`.
    """
    urls = _list_urls(examples)
    output_urls = [url for url in urls if is_output_directory(url)]
    collection = images if len(output_urls) == len(urls) else None
    return [_read_corrections(url, collection) if url in output_urls else url for url in urls]


@wraps(build.build_bank, assigned=("__doc__",))
def build_bank(
    examples: Urls = (),
    out: Url | None = None,
    *,
    images: Url | None = None,
    unlabeled: Url | None = None,
    **options: Any,
) -> Bank:
    resolved_examples = resolve_examples(examples, images)
    with TemporaryDirectory(prefix="devit-") as directory:
        pool = None
        if unlabeled is not None:
            pool = sample_source(
                StoragePath.from_url(unlabeled),
                SourceSettings(),
                StoragePath.from_url(directory),
                validate_settings(BuildSettings, {"bands": options.get("bands")}).bands,
                POOL_SIZE_RATIO * build.UNLABELED_SAMPLE_SIZE,
            )
        bank = build.build_bank(resolved_examples, out, images=images, unlabeled=pool, **options)
    if not options.get("classes"):
        for url in filter(is_output_directory, _list_urls(examples)):
            _warn_of_missing_classes(OutputDirectory.open(url), bank)
    return bank


def _read_corrections(out: StoragePath, collection: Url | None) -> Annotations:
    annotations = read_corrected_examples(out, collection)
    return replace(annotations, images=[replace(image, supersedes_others=True) for image in annotations.images])


def _list_urls(examples: Urls) -> list[StoragePath]:
    urls = [examples] if isinstance(examples, str | os.PathLike | StoragePath) else examples
    return list(dict.fromkeys(map(StoragePath.from_url, urls)))


def _warn_of_missing_classes(output: OutputDirectory, bank: Bank) -> None:
    class_keys = {get_class_key(record.name) for record in bank.classes}
    if missing_names := [record.name for record in output.run.classes if get_class_key(record.name) not in class_keys]:
        logger.warning(
            f"{output.root}: the new bank lacks its classes {', '.join(missing_names)}, which no correction contains; "
            "to keep them, also pass the earlier examples, or --base with the earlier bank"
        )
