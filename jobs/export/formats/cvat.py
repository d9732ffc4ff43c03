"""A zip in CVAT's own format, "CVAT for images 1.1"."""

import json
import logging
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from jobs.export.destination import StagedWriter
from jobs.export.formats.images import INDEX_NAME, open_index, store_image
from jobs.export.formats.text import escape_xml
from jobs.export.selection import ExportedImage, ExportSelection
from jobs.export.split import SUBSETS

log = logging.getLogger("devit")

LABELS_NAME = "devit-labels.json"  # For CVAT's raw label editor: a task must have the labels before it accepts boxes.
# If no frame has an image's name, CVAT uses its `id` as the frame number. These ids exceed every task's frame count,
# so the import fails instead of putting the boxes on another image.
_FIRST_IMAGE_ID = 10**9
_SCORE_ATTRIBUTE = {"name": "score", "input_type": "text", "mutable": False, "default_value": "", "values": [""]}
_LABEL_TEMPLATE = (
    "      <label><name>{}</name><type>rectangle</type><attributes><attribute><name>score</name>"
    "<mutable>False</mutable><input_type>text</input_type><default_value/><values/></attribute></attributes></label>\n"
)


def write_cvat(selection: ExportSelection, writer: StagedWriter, file_name: str, embed_images: bool = True) -> None:
    """Write a CVAT zip.

    Args:
        selection: The images and detections.
        writer: Receives the files.
        file_name: The name of the zip.
        embed_images: Put the copies in the zip. If false, they go to `images/` beside it.
    """
    with (
        ZipFile(writer.reserve_path(file_name), "w", ZIP_DEFLATED, compresslevel=1) as archive,
        TemporaryDirectory(dir=writer.staging_directory) as buffer_directory,
    ):
        labels = [{"name": name, "type": "rectangle", "attributes": [_SCORE_ATTRIBUTE]} for name in selection.classes]
        archive.writestr(LABELS_NAME, json.dumps(labels, indent=1))
        # A zip is written one member at a time, so these two are buffered until the images are in it.
        document_path = Path(buffer_directory, "annotations.xml")
        index_path = Path(buffer_directory, INDEX_NAME)
        with document_path.open("w", encoding="utf-8") as document, open_index(index_path) as add_to_index:
            document.write(_format_header(selection))
            for index, image in enumerate(_make_stems_unique(selection)):
                document.write(_format_image(image, _FIRST_IMAGE_ID + index, selection.has_split))
                if image.copy and embed_images:
                    directory = f"images/{image.subset}" if selection.has_split else "images"
                    archive.writestr(f"{directory}/{image.name}", image.copy.data, ZIP_STORED)
                    add_to_index(image)
                else:
                    store_image(image, selection, writer)
            document.write("</annotations>\n")
        if selection.settings.copy_images and embed_images:
            archive.write(index_path, index_path.name)
        archive.write(document_path, document_path.name)


def _make_stems_unique(images: Iterable[ExportedImage]) -> Iterator[ExportedImage]:
    """CVAT matches a frame by its path without the suffix, so it would merge the boxes of `a.jpg` and `a.png`."""
    used_stems: set[str] = set()
    renamed_count = 0
    example = ""
    for image in images:
        stem, suffix = posixpath.splitext(image.name)
        while stem in used_stems:
            stem = f"{stem}_{image.source.image_id}"
        used_stems.add(stem)
        if stem + suffix != image.name:
            renamed_count += 1
            example = example or f"{image.name} as {stem}{suffix}"
            image = replace(image, name=stem + suffix)
        yield image
    if renamed_count:
        log.warning(
            f"CVAT cannot distinguish names that differ only in their suffix. Images renamed: {renamed_count:,}, "
            f"such as {example}. Rename the task's files to match, or add --copy-images"
        )


def _format_header(selection: ExportSelection) -> str:
    subsets = f"    <subsets>{'\n'.join(SUBSETS)}</subsets>\n" if selection.has_split else ""
    labels = "".join(_LABEL_TEMPLATE.format(escape_xml(name)) for name in selection.classes)
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
        "  <meta><task>\n    <name>Model-labelled by devit</name><mode>annotation</mode>\n"
        f"{subsets}    <labels>\n{labels}    </labels>\n  </task></meta>\n"
    )


def _format_image(image: ExportedImage, element_id: int, has_split: bool) -> str:
    source = "manual" if image.is_human else "auto"
    boxes = "".join(
        f'    <box label="{escape_xml(label)}" source="{source}" occluded="0" xtl="{x0:.2f}" ytl="{y0:.2f}" '
        f'xbr="{x1:.2f}" ybr="{y1:.2f}" z_order="0"><attribute name="score">{score:.4f}</attribute></box>\n'
        for label, score, (x0, y0, x1, y1) in image.iterate_detections()
    )
    width, height = image.source.size
    subset = f' subset="{image.subset}"' if has_split else ""
    attributes = f'id="{element_id}" name="{escape_xml(image.name)}"{subset} width="{width}" height="{height}"'
    return f"  <image {attributes}>\n{boxes}  </image>\n"
