"""`devit label` from and to a real S3 server, with the sockets of its processes monitored."""

import os
import re
import subprocess
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest
from aiobotocore.httpsession import AIOHTTPSession
from pycocotools.coco import COCO

import devit
from benchmarks.stub_detector import make_tiny_image
from jobs.demo import read_sample_image
from jobs.runtime.network import is_loopback
from tests.tools import DEVIT, S3_KEY, S3_SECRET, write_files


def collect_socket_addresses(process):
    """Collect the addresses that `process` and its descendants listen on or connect to, until it exits."""
    addresses = set()
    while process.poll() is None:
        with suppress(psutil.Error):
            process_ids = {member.pid for member in [process, *process.children(recursive=True)]}
            for connection in psutil.net_connections():  # One call, since each reads all of the kernel's socket tables.
                if connection.pid in process_ids and connection.status == psutil.CONN_LISTEN:
                    addresses.add(connection.laddr.ip)
                elif connection.pid in process_ids and connection.raddr:
                    addresses.add(connection.raddr.ip)
        time.sleep(0.25)
    return addresses


def test_bucket_is_labeled_through_a_named_profile_with_only_loopback_traffic(s3, s3_endpoint, bank, tmp_path):
    root = f"s3://{s3.bucket}"
    s3.pipe({f"{root}/in/day 1/coins [1].png": read_sample_image("coins.png"), f"{root}/in/bad.jpg": b"<html>"})
    s3.pipe({f"{root}/input/other.jpg": b"x", f"{root}/bank": bank.read_bytes()})
    s3.call_s3("put_object", Bucket=s3.bucket, Key="in/day 1/", Body=b"")
    profile = (
        f"[profile lab]\nendpoint_url={s3_endpoint}\naws_access_key_id={S3_KEY}\naws_secret_access_key={S3_SECRET}\n"
    )
    home = write_files(tmp_path / "home", {".aws/config": profile.encode()})
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RAY_"))}
    environment.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    environment |= {"HOME": str(home), "AWS_PROFILE": "lab", "RAY_ADDRESS": "local"}

    command = [DEVIT, "label", f"{root}/in", "--bank", f"{root}/bank", "--out", f"{root}/out", "--workers", "1"]
    with (tmp_path / "log").open("w") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        addresses = collect_socket_addresses(process)
    log_text = (tmp_path / "log").read_text()
    assert process.returncode == 0, log_text
    assert addresses
    assert all(map(is_loopback, addresses)), addresses
    assert S3_SECRET not in log_text
    assert not (home / ".ray").exists()
    assert not (home / "ray_bootstrap_config.yaml").exists()

    images = pd.read_parquet(f"{s3.bucket}/out/images", filesystem=s3).set_index("path")
    assert images.status.to_dict() == {"bad.jpg": "error", "day 1/coins [1].png": "ok"}
    assert images.uri["day 1/coins [1].png"] == f"{root}/in/day 1/coins [1].png"
    detections = pd.read_parquet(f"{s3.bucket}/out/detections", filesystem=s3)
    assert set(detections.label) == {"coin"}
    assert len(detections) > 20
    s3.get(f"{root}/out/coco", str(tmp_path / "coco"), recursive=True)
    assert sum(len(COCO(file).anns) for file in (tmp_path / "coco").iterdir()) == len(detections)
    assert s3.exists(f"{root}/out/_SUCCESS")
    assert devit.label(f"{root}/in", bank, out=f"{root}/out").labelled == 0


@pytest.mark.parametrize(
    ("source", "message"), [("s3://absent-bucket/in", "no such bucket"), ("s3://{}/in", "no such file or directory")]
)
def test_wrong_bucket_and_a_wrong_prefix_have_different_messages(s3, label, tmp_path, source, message):
    with pytest.raises(devit.UserError, match=message):
        label(source.format(s3.bucket), tmp_path / "out")


def test_requester_pays_header_is_sent_with_every_request_for_the_images_and_no_other(s3, label, monkeypatch):
    s3.pipe({f"{s3.bucket}/in/{number}.png": make_tiny_image(number) for number in range(2)})
    requests = []
    send = AIOHTTPSession.send

    async def record_request(session, request):
        requests.append((request.url, "x-amz-request-payer" in request.headers))
        return await send(session, request)

    monkeypatch.setattr(AIOHTTPSession, "send", record_request)
    summary = label(f"s3://{s3.bucket}/in", f"s3://{s3.bucket}/out", source_requester_pays=True, shard_size=2)
    assert (summary.images, summary.errors) == (2, 0)
    source_pattern = re.compile(f"({s3.bucket}/|prefix=)in")
    assert {(bool(source_pattern.search(url)), has_header) for url, has_header in requests} == {
        (True, True),
        (False, False),
    }
