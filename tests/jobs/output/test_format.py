"""What an output records about its run, how version 3 is migrated, and how a missing shard is detected."""

import json
import shutil
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from PIL import Image

import devit
from benchmarks.stub_detector import StubDetector, make_tiny_image
from devit_model.errors import UserError
from devit_model.version import __version__
from jobs.output.directory import OutputDirectory
from jobs.output.tables import REVISION_KEY
from prototypes.storage import StoragePath
from tests.jobs.label.collection import (
    InProcessPool,
    SimulatedCrash,
    fail_if_called,
    get_modification_times,
    make_crashing_progress,
    read_table,
    read_verified_rows,
    write_collection,
)
from tests.tools import make_coco_annotations, write_coco, write_files

CPU_RUNTIME = {"device": "cpu", "dtype": "float32", "devit_version": __version__}


@pytest.fixture
def images(tmp_path):
    return write_collection(tmp_path / "in", 9)


@pytest.fixture
def output_directory(label, images, tmp_path):
    """A finished run of `images`, in three shards."""
    label(images, tmp_path / "out", shard_size=3)
    return tmp_path / "out"


def read_run(output_directory):
    return json.loads((output_directory / "run.json").read_text())


def read_shard_runtimes(output_directory, shard):
    return json.loads(pq.read_schema(output_directory / f"images/{shard:06d}.parquet").metadata[b"devit.runtimes"])


def downgrade_to_version_3(output_directory):
    """Remove what version 4 added. Rewriting the shards also invalidates their statistics."""
    run = read_run(output_directory) | {"format_version": 3}
    del run["runtimes"], run["settings"]["device"], run["settings"]["multi_label"]
    (output_directory / "run.json").write_text(json.dumps(run))
    for file in output_directory.glob("images/*.parquet"):
        rows = pq.read_table(file)
        pq.write_table(rows.replace_schema_metadata({REVISION_KEY: rows.schema.metadata[REVISION_KEY]}), file)


def test_runtime_is_recorded_in_the_summary_status_run_and_shards(label, images, tmp_path):
    output_directory = tmp_path / "out"
    with pytest.raises(SimulatedCrash):
        label(images, output_directory, shard_size=3, progress=make_crashing_progress(3))
    assert read_run(output_directory)["runtimes"] == [CPU_RUNTIME]
    summary = label(images, output_directory)
    assert "on cpu in float32" in str(summary)
    for report in (summary, devit.status(output_directory), label(images, output_directory, fail_if_called)):
        assert {name: getattr(report, name) for name in CPU_RUNTIME} == CPU_RUNTIME
    assert (read_run(output_directory)["format_version"], read_run(output_directory)["runtimes"]) == (5, [CPU_RUNTIME])
    assert [read_shard_runtimes(output_directory, shard) for shard in range(3)] == [[CPU_RUNTIME]] * 3


def test_rerun_on_another_device_is_accepted_and_both_are_recorded(label, images, output_directory):
    class GpuDetector(StubDetector):
        device_config = SimpleNamespace(device=SimpleNamespace(type="cuda"), dtype_name="float16")

    pool = InProcessPool()
    write_files(images, {"004.png": make_tiny_image(40)})
    summary = label(images, output_directory, device="cuda", detector_class=GpuDetector, pool_executor=pool)
    assert (summary.labelled, summary.device, summary.dtype) == (1, "cuda", "float16")
    assert [config.output.run.settings.device for config in pool.configs] == ["cuda"]
    assert (devit.status(output_directory).device, devit.status(output_directory).dtype) == (
        "cpu, cuda",
        "float16, float32",
    )
    expected = [CPU_RUNTIME, CPU_RUNTIME | {"device": "cuda", "dtype": "float16"}]
    assert read_run(output_directory)["runtimes"] == read_shard_runtimes(output_directory, 1) == expected
    assert read_shard_runtimes(output_directory, 0) == [CPU_RUNTIME]


def test_changing_multi_label_rewrites_only_the_derived_files(label, images, output_directory):
    assert devit.rethreshold(output_directory, {"dog": 0.25}) == 9  # A dog on the cat's box now reaches its threshold.
    before = get_modification_times(output_directory)["images/000000.parquet"]
    for multi_label, expected_count in ((True, 18), (False, 9)):
        assert label(images, output_directory, fail_if_called, multi_label=multi_label).detections == expected_count
        assert len(read_verified_rows(output_directory)) == 9
        assert len(read_table(output_directory, "detections")) == expected_count
        assert OutputDirectory.open(output_directory).run.settings.multi_label == multi_label
    assert get_modification_times(output_directory)["images/000000.parquet"] == before


def test_unfinished_version_3_output_resumes_without_relabeling(label, images, tmp_path):
    output_directory = tmp_path / "out"
    with pytest.raises(SimulatedCrash):
        label(images, output_directory, shard_size=3, progress=make_crashing_progress(3))
    downgrade_to_version_3(output_directory)
    assert (devit.status(output_directory).done, devit.status(output_directory).device) == (3, "unknown")
    assert read_run(output_directory)["format_version"] == 3
    summary = label(images, output_directory)
    assert (summary.labelled, summary.device, len(read_verified_rows(output_directory))) == (6, "cpu", 9)
    assert (read_run(output_directory)["format_version"], devit.status(output_directory).device) == (5, "cpu, unknown")


@pytest.mark.parametrize("version", [2, 6])
def test_unsupported_format_version_is_refused(output_directory, version):
    (output_directory / "run.json").write_text(json.dumps(read_run(output_directory) | {"format_version": version}))
    with pytest.raises(UserError, match=f"its format version is {version}"):
        devit.status(output_directory)


def test_stored_records_keep_their_released_keys(output_directory):
    backlog = json.loads((output_directory / "backlog.json").read_text())
    stats = json.loads((output_directory / "tallies/000000.json").read_text())
    assert backlog.keys() == {"revision", "started", "tasks", "unplanned", "stopped"}
    assert backlog["tasks"][0] == {"shard": 0, "parts": [1], "images": 3}
    assert stats.keys() >= {
        *("revision", "images", "errors", "causes", "detections", "thresholds", "versions"),
        *("work", "unread", "stale", "runtimes"),
    }
    assert stats["work"].keys() == {"labelled", "failed", "started", "finished", "runtime", "skipped_pages"}


@pytest.mark.parametrize("command", ["status", "export", "report", "review", "evaluate", "rethreshold"])
def test_every_reader_refuses_an_output_with_a_deleted_shard(output_directory, tmp_path, command):
    (output_directory / "images/000001.parquet").unlink()
    arguments = {
        "status": [],
        "export": [tmp_path / "export.json"],
        "report": [tmp_path / "report.html"],
        "review": [tmp_path / "review"],
        "evaluate": [write_coco(tmp_path, make_coco_annotations({"000.png": [("cat", [0, 0, 1, 4])]}))],
        "rethreshold": [{"dog": 0.1}],
    }
    with pytest.raises(UserError, match=r"images/000001\.parquet: is missing"):
        getattr(devit, command)(output_directory, *arguments[command])


@pytest.mark.parametrize(
    ("shard", "removed_directories"),
    [(2, ["changes"]), (2, ["detections", "coco", "tallies"]), (1, ["detections", "coco", "tallies", "changes"])],
)
def test_deleted_shard_is_detected_by_any_remaining_record_and_relabeled(
    label, images, output_directory, shard, removed_directories
):
    (output_directory / f"images/{shard:06d}.parquet").unlink()
    for name in removed_directories:
        shutil.rmtree(output_directory / name)
    with pytest.raises(UserError, match=rf"00000{shard}\.parquet: is missing"):
        devit.status(output_directory)
    assert label(images, output_directory).labelled == 3
    assert devit.status(output_directory).done == len(read_verified_rows(output_directory)) == 9


def test_remote_images_of_a_version_3_manifest_are_relabeled_only_if_replaced(label, s3, tmp_path):
    uris = [f"s3://{s3.bucket}/{number}.png" for number in range(6)]
    s3.pipe({uri: make_tiny_image(number) for number, uri in enumerate(uris)})
    manifest = write_files(tmp_path, {"list.txt": "\n".join(uris).encode()}) / "list.txt"
    output_directory = tmp_path / "out"
    label(manifest, output_directory)
    for file in [*output_directory.glob("manifest/*.parquet"), *output_directory.glob("images/*.parquet")]:
        rows = pq.read_table(file)  # Version 3 recorded no size or ETag for these images.
        pq.write_table(rows.set_column(rows.column_names.index("version"), "version", [[""] * len(rows)]), file)
    downgrade_to_version_3(output_directory)
    s3.pipe_file(uris[2], make_tiny_image(20))
    assert label(manifest, output_directory).labelled == 1
    assert list(read_verified_rows(output_directory).width) == [1, 2, 21, 4, 5, 6]


def test_summary_counts_skipped_files_and_pages(label, images, tmp_path):
    page = Image.new("RGB", (4, 4))
    page.save(images / "scan.tiff", save_all=True, append_images=[page, page])
    summary = label(write_files(images, {"a.pdf": b"x", "b.pdf": b"x", "c.pdf": b"x"}), tmp_path / "out")
    assert summary.skipped == {".pdf files": 3, "additional TIFF pages": 2}
    assert "Skipped 3 .pdf files, 2 additional TIFF pages." in str(summary)


def test_store_that_ignores_conditional_writes_is_refused_before_a_run_starts(label, images, s3, monkeypatch):
    monkeypatch.setattr(StoragePath, "create", lambda file, data: bool(file.write(data)))
    with pytest.raises(UserError, match="ignores the condition If-None-Match"):
        label(images, f"s3://{s3.bucket}/out")
    assert s3.find(s3.bucket) == []
