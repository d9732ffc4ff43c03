"""Two stores on one directory represent two gateways, or the service before and after a restart."""

import shutil
import time

import pytest

from jobs.serve.bank_store import BankStore, BuildRecord
from jobs.serve.errors import ConflictError, NotFoundError, UnavailableError
from jobs.serve.messages import BuildProgress
from jobs.serve.settings import ServiceSettings
from tests.jobs.serve.stub_service import make_stub_bank


@pytest.fixture
def bank_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("bank") / "bank.safetensors"
    path.write_bytes(make_stub_bank({"owl": 1}))
    return path


@pytest.fixture(params=["local", "s3"])
def stores(request, tmp_path):
    root = f"s3://{request.getfixturevalue('s3').bucket}" if request.param == "s3" else tmp_path
    directory = f"{root}/banks"
    return [BankStore(ServiceSettings(banks=directory)) for _ in range(2)]


def test_stores_share_creation_replacement_and_deletion(stores, bank_file):
    first_store, second_store = stores
    assert second_store.list_names() == []
    first_store.claim_name("birds", replace=False)
    for operation in (
        lambda: second_store.claim_name("birds", replace=True),
        lambda: second_store.delete_bank("birds"),
    ):
        with pytest.raises(ConflictError, match="being built"):
            operation()
    first_store.write_bank("birds", bank_file.read_bytes())
    first_store.release_name("birds")
    assert second_store.list_names() == ["birds"] and second_store.read_build_record("birds") is None

    with pytest.raises(ConflictError, match="exists"):
        second_store.claim_name("birds", replace=False)
    previous_source = second_store.get_source("birds")
    second_store.claim_name("birds", replace=True)
    second_store.write_bank("birds", make_stub_bank({"owl": 1, "wren": 1}))
    second_store.release_name("birds")
    assert second_store.get_source("birds") != previous_source

    second_store.delete_bank("birds")
    assert first_store.list_names() == []
    with pytest.raises(NotFoundError):
        second_store.get_source("birds")


def test_build_without_heartbeat_fails_and_releases_its_name(stores):
    first_store, second_store = stores
    (first_store.directory / "birds.build.json").write(
        BuildRecord(updated=time.time() - 3600).model_dump_json().encode()
    )
    assert "stopped during the build" in second_store.read_build_record("birds").error
    second_store.claim_name("birds", replace=False)
    assert first_store.read_build_record("birds").error is None


def test_cancellation_reaches_the_gateway_that_runs_the_build(stores):
    first_store, second_store = stores
    with pytest.raises(NotFoundError, match="not being built"):
        second_store.cancel_build("birds")
    first_store.claim_name("birds", replace=False)
    progress = BuildProgress("Fitting", 3, 10)
    assert not first_store.write_heartbeat("birds", progress)
    assert second_store.read_build_record("birds").progress == progress
    second_store.cancel_build("birds")
    assert first_store.write_heartbeat("birds", progress)


def test_build_record_of_format_version_1_is_read(tmp_path):
    (tmp_path / "birds.build.json").write_text('{"format_version": 1, "updated": 1.0, "error": "no boxes"}')
    assert BankStore(ServiceSettings(banks=str(tmp_path))).read_build_record("birds").error == "no boxes"


def test_clients_cannot_modify_default_bank_or_unrelated_files(tmp_path, bank_file):
    shutil.copy(bank_file, tmp_path / "main.safetensors")
    (tmp_path / "weights.safetensors").write_bytes(b"not a bank")
    store = BankStore(ServiceSettings(bank=[str(tmp_path / "main.safetensors")], banks=str(tmp_path)))
    for name in ("default", "main", "weights"):
        for operation in (store.delete_bank, lambda name: store.claim_name(name, replace=True)):
            with pytest.raises(ConflictError):
                operation(name)
    assert {file.name for file in tmp_path.iterdir()} == {"main.safetensors", "weights.safetensors"}


def test_storage_errors_contain_no_path(tmp_path):
    (tmp_path / "file").touch()
    store = BankStore(ServiceSettings(bank=[str(tmp_path / "removed")], banks=str(tmp_path / "file/banks")))
    for operation in (lambda: store.get_source("default"), lambda: store.claim_name("birds", replace=False)):
        with pytest.raises(UnavailableError, match="the bank storage is unavailable") as error_info:
            operation()
        assert "/" not in str(error_info.value)
