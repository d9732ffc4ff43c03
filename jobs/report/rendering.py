"""Render the templates in `page/`, and publish the result as one HTML file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from jobs.export.destination import check_outside, stage_files
from jobs.output.directory import OutputDirectory
from jobs.report.charts import make_histogram
from prototypes.images.drawing import get_class_hue
from prototypes.storage import StoragePath, Url


@contextmanager
def stage_page(to: Url, page_format: str, outputs: Iterable[OutputDirectory]) -> Iterator[Path]:
    """Check a page's destination before any work is done, and publish the page when the block ends.

    Args:
        to: The file to write.
        page_format: An existing file is replaced only if it is an unmodified page of this format.
        outputs: The runs among whose files `to` must not be.

    Yields:
        The local path at which to write the page.

    Raises:
        UserError: `to` may not be written.
    """
    file = StoragePath.from_url(to)
    for output in outputs:
        check_outside(output, file)
    with stage_files(file.parent, replaced_format=page_format) as writer:
        yield writer.reserve_path(file.name)


def render_page(template_name: str, class_names: Iterable[str], **context: Any) -> bytes:
    """Render the template `template_name` with `context`, and with `hues`: the color of each of `class_names`."""
    environment = Environment(
        loader=PackageLoader("jobs.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "percent": lambda fraction: f"{100 * fraction:.1f}"}
    environment.globals["make_histogram"] = make_histogram
    hues = {name: round(360 * get_class_hue(index)) for index, name in enumerate(class_names)}
    return environment.get_template(template_name).render(hues=hues, **context).encode()
