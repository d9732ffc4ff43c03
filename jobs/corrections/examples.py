"""Give the corrected images of an output directory as examples, for `devit bank build OUT`."""

import io
from dataclasses import dataclass, field
from typing import Any

from jobs.export.image_reader import ImageReader, SourceImage
from jobs.output.corrections import read_effective_corrections
from jobs.output.directory import OutputDirectory
from prototypes.annotations.structures import NEGATIVE, AnnotatedImage, Annotations, Instance
from prototypes.storage import StoragePath, Url


@dataclass(frozen=True, repr=False)
class LabeledImagePath(StoragePath):
    """An image of a run, which may be part of an archive or a video. `read` verifies the row's SHA-256."""

    reader: ImageReader = field(compare=False, kw_only=True)
    image: SourceImage = field(compare=False, kw_only=True)

    @classmethod
    def from_row(cls, row: dict[str, Any], reader: ImageReader) -> LabeledImagePath:
        """Locate the image of `row`, a row of `images/`, with `reader`."""
        image = reader.locate_image(row)
        return cls(image.file.url, image.file.options, reader=reader, image=image)

    def get_details(self) -> dict[str, Any]:
        return {"type": "file", "size": len(self.read())} if self.image.archive else self.image.file.get_details()

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.read())) if self.image.archive else self.image.file.open()

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        content = self.reader.read_image(self.image)
        return content[start:end] if isinstance(content, bytes) else self.image.file.read(start, end)


def is_output_directory(url: Url | StoragePath) -> bool:
    """Check whether `url` is an output directory of `label`."""
    root = StoragePath.from_url(url)
    if not (root.exists() and root.is_directory() and (root / "run.json").is_file()):
        return False
    return (root / "manifest").exists() or (root / "tallies").exists()  # Other programs write a `run.json` too.


def read_corrected_examples(out: Url | StoragePath, images: Url | None = None) -> Annotations:
    """Read the corrections that are in effect as examples. The model's own detections are never included.

    Args:
        out: The output directory of `label`.
        images: The directory to which the collection has moved, if it has.

    Returns:
        One image per correction, with the output's class names and with the rejected boxes as negatives.

    Raises:
        UserError: `out` is not an output directory, or is damaged.
    """
    output = OutputDirectory.open(out)
    reader = ImageReader(output, str(images) if images else None)
    examples = [
        AnnotatedImage(
            name=row["path"],
            size=(row["width"], row["height"]) if row["width"] else None,
            instances=list(correction.instances or ()),
            negatives=[
                Instance(f"{number} of the rejected", NEGATIVE, box)
                for number, box in enumerate(correction.rejected_boxes, 1)
            ],
            complete=correction.complete,
            confirmed=True,
            source=output.get_file("corrections", row["shard"]),
            file=LabeledImagePath.from_row(row, reader),
            boxes_are_upright=True,
        )
        for row, correction in read_effective_corrections(output)
    ]
    if examples:
        negative_count = sum(len(example.negatives) for example in examples)
        note = f"{output.root}: corrected images: {len(examples):,}; negatives on them: {negative_count:,}"
    else:
        note = f"{output.root}: has no corrections; add some with `devit correct`"
    used_names = {instance.label for example in examples for instance in example.instances}
    class_names = [record.name for record in output.run.classes if record.name in used_names]
    return Annotations(output.root, class_names, examples, notes=[note])
