"""Label Studio tasks with predictions, and the labeling interface that shows them."""

import json
import posixpath
from statistics import fmean
from typing import Any
from urllib.parse import quote

from devit_model.errors import UserError
from jobs.export.destination import StagedWriter
from jobs.export.formats.images import store_image
from jobs.export.formats.text import escape_xml
from jobs.export.selection import ExportedImage, ExportSelection

_INTERFACE_TEMPLATE = """<View>
  <!-- Written by devit -->
  <Image name="image" value="$image" zoom="true"/>
  <RectangleLabels name="label" toName="image">
{}  </RectangleLabels>
</View>
"""


def write_tasks(selection: ExportSelection, writer: StagedWriter, file_name: str) -> None:
    """Write `selection` to `writer` as `file_name`, with the interface in `STEM.label_config.xml`."""
    tasks_path = writer.reserve_path(file_name)
    interface_path = writer.reserve_path(f"{posixpath.splitext(file_name)[0]}.label_config.xml")
    labels = "".join(map(_format_label, selection.classes))
    interface_path.write_text(_INTERFACE_TEMPLATE.format(labels), encoding="utf-8")
    model_version = f"devit {selection.run.bank[:12]}"
    with tasks_path.open("w", encoding="utf-8") as file:
        file.write("[")
        for index, image in enumerate(selection):
            data = {"image": _get_image_url(image), "path": image.path, "source": image.label_source}
            if selection.has_split:
                data["subset"] = image.subset
            task = {"predictions": [{"model_version": model_version} | _make_prediction(image)], "data": data}
            file.write(f"{',' if index else ''}\n{json.dumps(task)}")
            store_image(image, selection, writer)
        file.write("\n]\n")


def _format_label(name: str) -> str:
    """Label Studio replaces `$word` in a value by the task's data. Results store the alias, which stays text."""
    alias = f' alias="{escape_xml(name)}"' if "$" in name else ""
    value = name.replace("$", "\N{FULLWIDTH DOLLAR SIGN}")
    return f'    <Label value="{escape_xml(value)}"{alias}/>\n'


def _get_image_url(image: ExportedImage) -> str:
    """Label Studio serves a local file by its path below a document root, and signs a store's URL itself."""
    if image.copy:
        return f"/data/local-files/?d=images/{quote(image.name)}"
    if image.source.archive:
        raise UserError(f"{image.path}: Label Studio cannot open an image in a tar file; add --copy-images")
    file = image.source.file
    if file.is_local:
        # The document root is the parent of IMAGES. A manifest may spell `path` differently from the file.
        path = image.path if file.url.endswith(image.path) else posixpath.normpath(image.path.replace("\\", "/"))
        depth = len(path.split("/"))
        return f"/data/local-files/?d={quote('/'.join(file.url.split('/')[-depth - 1 :]).lstrip('/'))}"
    url = str(file)
    if url.startswith(("http://", "https://")) and url.endswith(f"/{image.path}"):
        return url.removesuffix(image.path) + quote(image.path)
    return url


def _make_prediction(image: ExportedImage) -> dict[str, Any]:
    width, height = image.source.size
    x_scale = 100 / width
    y_scale = 100 / height
    results = [
        {
            "id": f"{image.source.image_id}-{number}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "score": score,
            "value": {
                "x": x0 * x_scale,
                "y": y0 * y_scale,
                "width": (x1 - x0) * x_scale,
                "height": (y1 - y0) * y_scale,
                "rotation": 0,
                "rectanglelabels": [label],
            },
        }
        for number, (label, score, (x0, y0, x1, y1)) in enumerate(image.iterate_detections(), 1)
    ]
    return {"score": fmean(image.detections.scores.tolist()) if results else 0.0, "result": results}
