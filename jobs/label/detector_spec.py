"""Load a bank's detector on a worker. A remote node needs neither a shared disk nor access to the model hub.

Importing Ray takes a second, which a run without pending work saves, so the methods import it when called.
"""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path

from devit_model import pretrained
from devit_model.registry import get_capabilities, list_pretrained_models
from jobs.output.run import RunRecord
from jobs.runtime.cluster import get_actor_device, get_node_id, make_node_options
from jobs.runtime.file_chunks import read_file_chunk
from prototypes.bank.bank import Bank
from prototypes.inference.detector import Detector
from prototypes.inference.settings import DetectorSettings

if TYPE_CHECKING:
    import ray

_CACHE_KEY_LENGTH = 16


@dataclass(frozen=True)
class BankDetectorSpec:
    """The `DetectorSpec` of `bank`, with the settings and the model configuration of `run`, on the driver."""

    bank: Bank
    run: RunRecord

    def load(self) -> Detector:
        """Load the detector in this process."""
        return _load_detector(self.bank, self.run.settings)

    def distribute(self, thread_count: int) -> RemoteDetectorSpec:
        """Put the bank into Ray's object store, and make the spec for actors with `thread_count` CPU threads."""
        import ray

        model_files = list_pretrained_files(self.run)
        file_sizes = [(path.resolve(), path.stat().st_size) for paths in model_files.values() for path in paths]
        cache_key = hashlib.sha256(repr((self.run.model.weights, file_sizes)).encode()).hexdigest()
        return RemoteDetectorSpec(
            bank_ref=ray.put(self.bank),
            settings=self.run.settings,
            thread_count=thread_count,
            model_files=model_files,
            cache_key=cache_key[:_CACHE_KEY_LENGTH],
            driver_node_id=get_node_id(),
        )


@dataclass(frozen=True)
class RemoteDetectorSpec:
    """The `DetectorSpec` of a bank, in a Ray actor.

    Attributes:
        bank_ref: The bank, in the object store.
        settings: The detector's settings. The actor's GPU reservation determines the device.
        thread_count: Number of CPU threads for torch.
        model_files: The files of each pretrained model, by model name, as paths on the driver's node.
        cache_key: Names the node's cache directory for those files. It changes whenever one of them does.
        driver_node_id: The node that the files are copied from.
    """

    bank_ref: ray.ObjectRef[Bank]
    settings: DetectorSettings
    thread_count: int
    model_files: dict[str, list[Path]]
    cache_key: str
    driver_node_id: str

    def load(self) -> Detector:
        """Load the detector in this actor. Its node copies each pretrained file once, and keeps it for later jobs."""
        import ray

        torch.set_num_threads(self.thread_count)
        is_driver_node = get_node_id() == self.driver_node_id
        for name, paths in self.model_files.items():
            pretrained.set_directory(name, paths[0].parent if is_driver_node else self._copy_model_files(name))
        settings = self.settings.model_copy(update={"device": get_actor_device(self.settings.device)})
        return _load_detector(ray.get(self.bank_ref), settings)

    def distribute(self, thread_count: int) -> RemoteDetectorSpec:
        """Copy this spec, with `thread_count` CPU threads."""
        return replace(self, thread_count=thread_count)

    def _copy_model_files(self, name: str) -> Path:
        """Copy the files of the model `name` from the driver's node into this node's cache; return their directory."""
        import ray

        cache_directory = cached_assets_path("devit", "weights", self.cache_key)
        model_directory = cache_directory / name
        read_chunk = ray.remote(read_file_chunk).options(**make_node_options(self.driver_node_id))
        with FileLock(cache_directory / ".lock"):
            model_directory.mkdir(parents=True, exist_ok=True)
            for source_path in self.model_files[name]:
                target_path = model_directory / source_path.name
                if target_path.exists():
                    continue
                staged_path = target_path.with_suffix(".part")
                with staged_path.open("wb") as file:
                    while chunk := ray.get(read_chunk.remote(source_path, file.tell())):
                        file.write(chunk)
                    file.flush()
                    os.fsync(file.fileno())
                staged_path.replace(target_path)
        return model_directory


def list_pretrained_files(run: RunRecord) -> dict[str, list[Path]]:
    """List the files of each pretrained model that the detector of `run` loads. A model's files share a directory."""
    names = list(list_pretrained_models(run.model.config))
    if run.settings.masks and get_capabilities(run.model.config).masks == "segmenter":
        names.append(pretrained.SAM)
    return {name: [path.absolute() for path in pretrained.list_model_files(name)] for name in names}


def _load_detector(bank: Bank, settings: DetectorSettings) -> Detector:
    detector = Detector(bank, **settings.model_dump())
    detector.optimize_for_throughput()
    return detector
