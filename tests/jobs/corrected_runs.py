"""Draw and correct the images of a written run, with no review directory."""

from itertools import groupby
from operator import itemgetter

from typer.testing import CliRunner

from jobs.cli.application import app
from jobs.output.corrections import Correction, save_corrections
from jobs.output.directory import OutputDirectory
from jobs.review.strategies import ReviewSettings, select_review_rows
from prototypes.annotations.structures import Instance


def make_cell(index):
    """Return cell `index` of an 8×6 grid over the default image. Boxes with different indices do not overlap."""
    return [index % 8 * 8, index // 8 * 8, index % 8 * 8 + 7, index // 8 * 8 + 7]


def select_paths(output_directory, count, strategy="random", **settings):
    """Select `count` images of `output_directory` by `strategy` and further `settings`, and return their paths."""
    review_settings = ReviewSettings(count=count, strategy=strategy, **settings)
    return select_review_rows(OutputDirectory.open(output_directory), review_settings)["path"].to_pylist()


def correct_images(output_directory, objects, paths=None):
    """Store `objects`, a list of (label, box) by path, as the corrections of `paths` (default: all of its keys)."""
    output = OutputDirectory.open(output_directory)
    selected_paths = set(objects if paths is None else paths)
    rows = [row for shard in output.read_shards(["image_id", "path", "sha256"]) for row in shard.to_pylist()]
    for shard_index, shard_rows in groupby((row for row in rows if row["path"] in selected_paths), itemgetter("shard")):
        corrections = [
            Correction(row["image_id"], row["sha256"], [Instance("1", *item) for item in objects[row["path"]]])
            for row in shard_rows
        ]
        save_corrections(output, shard_index, corrections)


def invoke_cli(*arguments):
    """Run the command line with `arguments` in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
