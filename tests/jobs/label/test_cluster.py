"""The job on a real Ray head, whose autoscaler starts nodes with logical GPUs, from and to S3."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import s3fs

from benchmarks.faults import FAULT_KINDS, read_output_files, run_with_faults
from benchmarks.flaky_store import start_flaky_store
from benchmarks.local_cluster import start_local_cluster
from benchmarks.stub_detector import make_tiny_image
from jobs.demo import read_sample_image
from prototypes.storage import StoragePath
from tests.tools import ROOT, S3_KEY, S3_SECRET

BUCKET = "my-bucket"  # As in docs/cluster.md.
STUB_IMAGE_COUNT = 32
STUB_SHARD_SIZE = 4
# The pause leaves time to inject each fault into a running shard, and costs no CPU time, unlike the real model.
STUB_DRIVER_CODE = f"""
import sys, time
from benchmarks.stub_detector import label
label(*sys.argv[1:], lambda batch: time.sleep(0.3), shard_size={STUB_SHARD_SIZE}, workers=2, gpus=0)
"""


@pytest.fixture(scope="module")
def deployment(s3_endpoint):
    """A bucket, a fault-injecting proxy for it, and a cluster that uses that proxy."""
    options = {"endpoint_url": s3_endpoint, "key": S3_KEY, "secret": S3_SECRET}
    s3fs.S3FileSystem(**options).mkdir(BUCKET)
    bucket = StoragePath(f"s3://{BUCKET}", options)
    with start_flaky_store(s3_endpoint) as store:
        store.stall_seconds = 1
        variables = {
            "AWS_ENDPOINT_URL": store.endpoint,
            "AWS_ACCESS_KEY_ID": S3_KEY,
            "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        }
        with start_local_cluster(2, variables) as cluster:
            yield bucket, store, cluster


@pytest.fixture(scope="module")
def documented_inputs(deployment, bank):
    """Upload the bank and the images that the command of docs/cluster.md names."""
    bucket, _, _ = deployment
    (bucket / "bank.safetensors").write(bank.read_bytes())
    (bucket / "photos/coins.png").write(read_sample_image("coins.png"))


def submit_documented_command(cluster, device_option):
    """Run the `ray job submit` command of docs/cluster.md on `cluster`, with `device_option` instead of its own."""
    command = re.search(r"^ray job submit.*?[^\\]$", (ROOT / "docs/cluster.md").read_text(), re.M | re.S)[0]
    command = command.replace("http://127.0.0.1:8265", cluster.dashboard).replace("--device cuda", device_option)
    environment = {name: value for name, value in cluster.environment.items() if name != "RAY_ADDRESS"}
    return subprocess.run(command, shell=True, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)


@pytest.mark.usefixtures("documented_inputs")
def test_gpu_job_launches_a_node_and_fails_naming_the_driver_if_torch_cannot_use_its_gpu(deployment):
    _, _, cluster = deployment
    result = submit_documented_command(cluster, "--device cuda")
    assert result.returncode != 0
    assert "waiting for its autoscaler" in result.stdout
    assert re.search(r"devit: device = 'cuda': torch .*(NVIDIA driver|without CUDA)", result.stdout), result.stdout


@pytest.mark.usefixtures("documented_inputs")
def test_documented_submission_labels_a_bucket_with_the_real_model(deployment):
    bucket, _, cluster = deployment
    result = submit_documented_command(cluster, "--device cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Labeled 1 images" in result.stdout
    assert S3_SECRET not in result.stdout + result.stderr
    files = read_output_files(bucket / "labels")
    assert files["_SUCCESS"]
    assert {row["label"] for row in files["detections/000000.parquet"]} == {"coin"}
    copies = list(Path(cluster.environment["HF_ASSETS_CACHE"]).rglob("model.safetensors"))
    assert len(copies) >= 2
    assert not any(map(os.path.islink, copies))  # Copied through Ray, not linked to the driver's files.


def test_output_is_unchanged_by_actor_node_driver_and_storage_failures(deployment, label, s3):
    bucket, store, cluster = deployment
    for number in range(STUB_IMAGE_COUNT):
        (bucket / f"tiny/{number}.png").write(make_tiny_image(number))
    label(f"{bucket}/tiny", f"{bucket}/expected", shard_size=STUB_SHARD_SIZE)
    command = [sys.executable, "-c", STUB_DRIVER_CODE, f"{bucket}/tiny", f"{bucket}/actual"]
    schedule = [(3 + index, kind) for index, kind in enumerate(FAULT_KINDS)]
    fault_counts = run_with_faults(command, cluster, store, schedule, random.Random(0))
    assert fault_counts == dict.fromkeys(FAULT_KINDS, 1)
    assert read_output_files(bucket / "actual") == read_output_files(bucket / "expected")
