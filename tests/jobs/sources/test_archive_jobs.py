"""The guarantees of the label job, and its readers, for zip files, Parquet files and videos."""

import random
import shutil
from itertools import count

import numpy as np
import pytest
from PIL import Image

import devit
from benchmarks import stub_detector
from benchmarks.archives import make_image_table, make_parquet, make_video, make_zip
from benchmarks.flaky_store import start_flaky_store
from jobs.export.image_reader import ImageReader
from jobs.output.directory import OutputDirectory
from prototypes.images.decoding import decode_image, encode_image
from prototypes.storage import StorageUnavailableError
from tests.jobs.label.collection import (
    InProcessPool,
    SimulatedCrash,
    fail_if_called,
    make_crashing_progress,
    read_table,
    read_verified_rows,
)
from tests.jobs.sources.listing import make_frames, open_collection
from tests.tools import open_sample_image, write_files

SUFFIXES = ("zip", "parquet", "mkv")
FRAMES = make_frames(24)


@pytest.fixture(params=SUFFIXES)
def suffix(request):
    return request.param


def encode_pngs(frames):
    return {f"{index:03d}.png": encode_image(Image.fromarray(pixels), "PNG") for index, pixels in enumerate(frames)}


def make_archive(suffix, frames):
    """Store `frames` losslessly. A video has one frame per second."""
    if suffix == "zip":
        return make_zip(encode_pngs(frames))
    if suffix == "parquet":
        return make_parquet(make_image_table(encode_pngs(frames)), row_group_size=5)
    options = {"qp": "0", "g": "5", "preset": "ultrafast"}
    return make_video(frames, "matroska", "libx264rgb", frame_rate=1, pixel_format="rgb24", codec_options=options)


def read_candidates(output_directory):
    """Return the labels, the scores and the boxes of each row, in the order of the paths."""
    rows = read_table(output_directory).sort_values("path")
    return [[(item["label"], item["score"], *item["box"]) for item in candidates] for candidates in rows.candidates]


@pytest.fixture(scope="module")
def expected_candidates(tmp_path_factory):
    """The stub detector's candidates for each of `FRAMES`, as a PNG file in a directory."""
    directory = tmp_path_factory.mktemp("reference")
    stub_detector.label(
        write_files(directory / "in", encode_pngs(FRAMES)), directory / "out", pool_executor=InProcessPool()
    )
    candidates = read_candidates(directory / "out")
    assert len({image_candidates[0] for image_candidates in candidates}) == len(FRAMES)
    return candidates


def test_real_detector_gives_the_same_detections_for_every_source(detector, label, tmp_path):
    frames = [np.asarray(open_sample_image("coins.png").convert("RGB"))[:302]]
    write_files(tmp_path, encode_pngs(frames) | {f"a.{suffix}": make_archive(suffix, frames) for suffix in SUFFIXES})
    images = []
    for name in ("000.png", *(f"a.{suffix}" for suffix in SUFFIXES)):
        source, entries = open_collection(tmp_path / name)
        images += [detector.decode_image(source.read_image(entry)) for entry in entries.values()]
    expected, *results = (detector.candidates([image])[0] for image in images)
    assert len(expected) > 20
    assert [result.records() for result in results] == [expected.records()] * len(SUFFIXES)


def test_crashed_job_resumes_and_labels_each_image_once(label, root, tmp_path, suffix, expected_candidates):
    (root / f"a.{suffix}").write(make_archive(suffix, FRAMES[:14]))
    (root / f"b.{suffix}").write(make_archive(suffix, FRAMES[14:]))
    with pytest.raises(SimulatedCrash):
        label(root, tmp_path / "out", progress=make_crashing_progress(8), shard_size=4)
    call_numbers = count()

    def crash_once(images):
        if next(call_numbers) == 5:
            raise SimulatedCrash

    assert label(root, tmp_path / "out", crash_once).labelled == 16
    assert len(read_verified_rows(tmp_path / "out")) == 24
    assert read_candidates(tmp_path / "out") == expected_candidates
    assert len(list(tmp_path.glob("out/images/*.parquet"))) == 6
    assert label(root, tmp_path / "out", fail_if_called).labelled == 0


def test_only_added_and_changed_images_are_labeled(label, root, tmp_path, suffix, expected_candidates):
    (root / f"a.{suffix}").write(make_archive(suffix, FRAMES[:4]))
    label(root, tmp_path / "out")
    (root / f"b.{suffix}").write(make_archive(suffix, FRAMES[4:6]))
    assert label(root, tmp_path / "out").labelled == 2
    image_ids = read_verified_rows(tmp_path / "out").image_id

    indices = [0, 9, 2, 3, 10]
    (root / f"a.{suffix}").write(make_archive(suffix, [FRAMES[index] for index in indices]))
    assert label(root, tmp_path / "out").labelled == 2
    assert read_verified_rows(tmp_path / "out").image_id[image_ids.index].equals(image_ids)
    assert read_candidates(tmp_path / "out") == [expected_candidates[index] for index in [*indices, 4, 5]]

    (root / f"b.{suffix}").remove()
    assert label(root, tmp_path / "out", fail_if_called, prune=True).labelled == 0
    assert read_candidates(tmp_path / "out") == [expected_candidates[index] for index in indices]


def test_renamed_archive_keeps_its_rows(label, tmp_path, suffix):
    images = write_files(tmp_path / "in", {f"a.{suffix}": make_archive(suffix, FRAMES[:6])})
    label(images, tmp_path / "out")
    (images / f"a.{suffix}").rename(images / f"b.{suffix}")
    label(images, tmp_path / "out", fail_if_called)
    assert [path.partition("/")[0] for path in read_verified_rows(tmp_path / "out").index] == [f"b.{suffix}"] * 6


def test_archive_replaced_after_listing_is_not_read(tmp_path, suffix):
    source, entries = open_collection(write_files(tmp_path, {f"a.{suffix}": make_archive(suffix, FRAMES[:3])}))
    write_files(tmp_path, {f"a.{suffix}": make_archive(suffix, FRAMES[5:6])})
    with pytest.raises(devit.UserError, match=r"^has changed since the archive was indexed"):
        source.read_image(list(entries.values())[-1])


def test_transient_faults_lose_nothing_and_an_outage_writes_no_error_rows(
    label, s3, s3_endpoint, tmp_path, monkeypatch, suffix, expected_candidates
):
    monkeypatch.setattr("prototypes.storage.failures._INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr("jobs.sources.members.video_file._BUFFER_BYTES", 2**10)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    images = f"s3://{s3.bucket}/in"
    for index in range(3):
        s3.pipe(f"{images}/{index}.{suffix}", make_archive(suffix, FRAMES[8 * index : 8 * index + 8]))
    rng = random.Random(0)
    with start_flaky_store(s3_endpoint) as store:

        def start_outage(stage, done_count, total_count):
            if done_count:
                store.fault = lambda method, target: "503" if method == "GET" else None

        settings = {"source_endpoint": store.endpoint, "shard_size": 4}
        with pytest.raises(StorageUnavailableError):
            label(images, tmp_path / "out", progress=start_outage, retry_timeout=0, **settings)
        assert set(read_table(tmp_path / "out").status) == {"ok"}
        shutil.rmtree(tmp_path / "out/archives")  # So that indexing meets the faults too.
        faults = iter(["cut", None, "reset", None, "503", "cut", *rng.choices(["cut", None, None, None], k=20)])
        store.fault = lambda method, target: next(faults, None) if method == "GET" else None
        label(images, tmp_path / "out", **settings)
    assert set(read_verified_rows(tmp_path / "out").status) == {"ok"}
    assert read_candidates(tmp_path / "out") == expected_candidates


def test_large_archives_are_indexed_on_the_cluster(cluster, label, tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.sources.indexes._MAX_LOCAL_BYTES", 0)
    for suffix in SUFFIXES:
        files = {f"{name}.{suffix}": make_archive(suffix, FRAMES[:2]) for name in "ab"}
        assert label(write_files(tmp_path / suffix, files), tmp_path / f"out-{suffix}").labelled == 4


def test_export_report_and_review_extract_the_images_of_a_moved_collection(label, tmp_path, suffix):
    label(write_files(tmp_path / "in", {f"a.{suffix}": make_archive(suffix, FRAMES[:7])}), tmp_path / "out")
    moved = shutil.copytree(tmp_path / "in", tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "in")
    devit.export(tmp_path / "out", tmp_path / "set", copy_images=True, images=str(moved))
    copies = [np.asarray(Image.open(file)) for file in sorted(tmp_path.glob("set/images/**/*.png"))]
    assert np.array_equal(copies, FRAMES[:7])
    devit.report(tmp_path / "out", tmp_path / "report.html", images=str(moved))
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()
    devit.review(tmp_path / "out", tmp_path / "review", images=str(moved))
    copies = [np.asarray(Image.open(file)) for file in tmp_path.glob("review/images/**/*.png")]
    assert copies
    assert {pixels.tobytes() for pixels in copies} <= {pixels.tobytes() for pixels in FRAMES[:7]}

    write_files(moved, {f"a.{suffix}": make_archive(suffix, FRAMES[10:17])})
    with pytest.raises(devit.UserError, match=r"has changed since|damaged zip member"):
        devit.export(tmp_path / "out", tmp_path / "other", copy_images=True, images=str(moved))


def test_frame_with_another_hash_is_accepted_only_from_the_unchanged_video(label, tmp_path):
    video = write_files(tmp_path, {"a.mkv": make_archive("mkv", FRAMES[:1])}) / "a.mkv"
    label(video, tmp_path / "out")
    reader = ImageReader(OutputDirectory.open(tmp_path / "out"), None)
    image = reader.locate_image(read_table(tmp_path / "out").iloc[0].to_dict() | {"sha256": "of other rounding"})
    assert np.array_equal(decode_image(reader.read_image(image)).pixels, FRAMES[0])
    video.touch()
    with pytest.raises(devit.UserError, match="its SHA-256 differs"):
        reader.read_image(image)


@pytest.mark.parametrize(
    ("suffixes", "expected_suffixes"),
    [(["png", "mkv", "zip"], {"png", "mkv"}), (["mkv", "zip"], {"mkv"}), (["zip", "parquet"], {"zip"})],
)
def test_type_of_a_mixed_directory_follows_the_precedence(tmp_path, suffixes, expected_suffixes):
    files = {f"a.{suffix}": b"x" if suffix == "png" else make_archive(suffix, FRAMES[:1]) for suffix in suffixes}
    _, entries = open_collection(write_files(tmp_path, files))
    assert {path.partition("/")[0] for path in entries} == {f"a.{suffix}" for suffix in expected_suffixes}
