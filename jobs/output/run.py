"""`run.json`: the banks, model, settings and runtimes that produced an output's labels, and the output's classes."""

import json
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, Literal

from pydantic import Field

from devit_model.errors import UserError
from jobs.output.class_mapping import RemapStep, StoredLabel, map_label
from prototypes.annotations.structures import get_class_key, normalize_class_name
from prototypes.bank.schema import ClassRecord, ModelRecord, ValidationReport
from prototypes.inference.settings import DetectorSettings
from prototypes.migrations import RUN_RECORD_VERSION, upgrade_run_record
from prototypes.storage import StoragePath
from prototypes.storage.schema import Record

# These settings do not change which candidates are stored, so they may differ between runs into one output.
PER_RUN_SETTINGS = frozenset({"device", "multi_label"})
HUMAN_SCORE = 1.0  # The score of a human box, and the threshold of a class that no bank detects.
_MAX_LISTED_CLASSES = 20

BankChangePolicy = Literal["error", "keep", "relabel"]


class Runtime(Record):
    """The device type, dtype and devit version that a worker ran the model with."""

    device: str
    dtype: str
    devit_version: str


# Stands for rows written in format version 3, which recorded no runtime.
UNKNOWN_RUNTIME = Runtime(device="unknown", dtype="unknown", devit_version="unknown")


class BankRecord(Record):
    """A bank that has labeled into the output.

    Attributes:
        fingerprint: The value of `bank_fingerprint` in its rows.
        classes: Under the bank's own names, with the thresholds that apply to its rows.
        model: The model that it ran with.
        settings: The settings that it ran with.
        remap_index: The first step of `RunRecord.remaps` that applies to its class names.
        relabel: Whether `label` replaces its rows with those of the current bank.
        retired: Whether it is an earlier bank that has no rows left. Its classes are then not the output's.
    """

    fingerprint: str
    classes: list[ClassRecord]
    model: ModelRecord
    settings: DetectorSettings
    remap_index: int = 0
    relabel: bool = False
    retired: bool = False


class RunRecord(Record):
    """The content of `run.json`. `bank`, `model`, `settings` and `validation` describe the current bank."""

    format_version: int = RUN_RECORD_VERSION
    bank: str  # The bank's fingerprint.
    classes: list[ClassRecord]  # The output's classes, which `with_changes` derives from the last three fields.
    model: ModelRecord  # Its configuration has the settings applied.
    settings: DetectorSettings
    validation: ValidationReport | None = None  # The bank's held-out figures, under its own class names.
    columns: list[tuple[str, str]] = Field(default_factory=list)  # Names and types that the source adds.
    runtimes: list[Runtime] = Field(default_factory=list)  # The union of the shards' runtimes.
    banks: list[BankRecord] = Field(default_factory=list)  # Oldest first. Read it with `list_banks`.
    remaps: list[RemapStep] = Field(default_factory=list)
    corrected_labels: list[StoredLabel] = Field(default_factory=list)  # The labels that corrections use.

    @property
    def thresholds(self) -> dict[str, float]:
        """Each class's minimum score. A class that merges several of a bank's classes has the lowest of theirs."""
        return {record.name: record.threshold for record in self.classes}

    def serialize(self) -> bytes:
        """Serialize to JSON."""
        return self.model_dump_json(indent=2).encode()

    def list_banks(self) -> list[BankRecord]:
        """List the banks, oldest first. `banks` is empty until the first change, while `classes` are the bank's."""
        return self.banks or [
            BankRecord(fingerprint=self.bank, classes=self.classes, model=self.model, settings=self.settings)
        ]

    def list_relabeled_banks(self) -> list[str]:
        """List the fingerprints of the banks whose rows `label` replaces."""
        return [bank.fingerprint for bank in self.banks if bank.relabel]

    def map_class_names(self, bank: BankRecord) -> dict[str, str | None]:
        """Map each class name of `bank` to the output's class, or to None if it is dropped."""
        names = {get_class_key(record.name): record.name for record in self.classes}
        labels = (StoredLabel(record.name, bank.remap_index) for record in bank.classes)
        return {label.name: self._get_output_name(label, names) for label in labels}

    def map_labels(self, labels: Iterable[StoredLabel]) -> list[str | None]:
        """Map each of `labels` to the output's class, or to None if it is dropped."""
        names = {get_class_key(record.name): record.name for record in self.classes}
        return list(map(cache(partial(self._get_output_name, names_by_key=names)), labels))

    def resolve_label(self, name: str) -> StoredLabel:
        """Interpret `name`, in any letter case: as a current class, else as a former one, else as a new one."""
        key = get_class_key(name)
        for record in self.classes:
            if get_class_key(record.name) == key:
                return StoredLabel(record.name, len(self.remaps))
        for index in reversed(range(len(self.remaps))):
            for former_name in self.remaps[index].mapping:
                if get_class_key(former_name) == key:
                    return StoredLabel(former_name, index)
        return StoredLabel(normalize_class_name(name), len(self.remaps))

    def get_class_name(self, name: str, location: object) -> str:
        """Get the output's spelling of the class `name`, or raise a `UserError` that starts with `location`."""
        for record in self.classes:
            if get_class_key(record.name) == get_class_key(name):
                return record.name
        listed_names = ", ".join(record.name for record in self.classes[:_MAX_LISTED_CLASSES])
        raise UserError(f"{location}: has no class {name!r}; it has {listed_names}")

    def with_changes(self, **fields: Any) -> RunRecord:
        """Copy this run with other `fields`, and derive `classes` from the banks, the corrections and the remaps."""
        run = self.model_copy(update={"banks": self.list_banks(), **fields})
        return run.model_copy(update={"classes": run._derive_classes()})

    def with_thresholds(self, thresholds: Mapping[str, float]) -> RunRecord:
        """Copy this run with `thresholds`, by the output's class names. They apply to the rows of every bank."""
        banks = []
        for bank in self.list_banks():
            names = self.map_class_names(bank)
            classes = [
                record.model_copy(update={"threshold": thresholds.get(names[record.name] or "", record.threshold)})
                for record in bank.classes
            ]
            banks.append(bank.model_copy(update={"classes": classes}))
        return self.with_changes(banks=banks)

    def _get_output_name(self, label: StoredLabel, names_by_key: Mapping[str, str]) -> str | None:
        name = map_label(label, self.remaps)
        return name and names_by_key.get(get_class_key(name))

    def _derive_classes(self) -> list[ClassRecord]:
        """Order the classes by first use, so that a new bank or correction does not change a COCO category id."""
        classes: dict[str, ClassRecord] = {}  # By class key.
        current_classes: dict[str, ClassRecord] = {}
        used_keys: set[str] = set()
        for bank in self.banks:
            bank_classes = self._merge_bank_classes(bank)
            classes |= bank_classes
            if bank.fingerprint == self.bank:
                current_classes = bank_classes
            if not bank.retired:
                used_keys.update(bank_classes)
        classes |= current_classes
        for label in self.corrected_labels:
            if name := map_label(label, self.remaps):
                classes.setdefault(get_class_key(name), ClassRecord(name=name, examples=None, threshold=HUMAN_SCORE))
                used_keys.add(get_class_key(name))
        return [record for key, record in classes.items() if key in used_keys]

    def _merge_bank_classes(self, bank: BankRecord) -> dict[str, ClassRecord]:
        """Make the records of the output's classes that `bank` detects, by class key."""
        classes: dict[str, ClassRecord] = {}
        for record in bank.classes:
            name = map_label(StoredLabel(record.name, bank.remap_index), self.remaps)
            if name is None:
                continue
            if other := classes.get(get_class_key(name)):  # Held-out figures do not carry over to a merged class.
                example_count = (other.examples or 0) + (record.examples or 0)
                threshold = min(other.threshold, record.threshold)
                record = ClassRecord(name=name, examples=example_count or None, threshold=threshold)
            classes[get_class_key(name)] = record.model_copy(update={"name": name})
        return classes


def parse_run(content: bytes | None, file: StoragePath) -> RunRecord:
    """Parse `run.json` and migrate it to `RUN_RECORD_VERSION`, in memory.

    Args:
        content: The file's bytes.
        file: The file, for error messages.

    Returns:
        The run.

    Raises:
        UserError: The file is damaged, or has an unsupported format version.
    """
    try:
        return RunRecord.model_validate(upgrade_run_record(json.loads(content or b""), str(file)))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file}: damaged, or not written by devit") from error


def merge_runtimes(runtimes: Iterable[Runtime]) -> list[Runtime]:
    """Sort `runtimes` and remove duplicates."""
    return sorted(set(runtimes), key=lambda runtime: (runtime.device, runtime.dtype, runtime.devit_version))


def join_runtime_field(runtimes: Iterable[Runtime], field_name: str) -> str | None:
    """Join the distinct values of the field `field_name` with commas. Returns None if `runtimes` is empty."""
    return ", ".join(sorted({getattr(runtime, field_name) for runtime in runtimes})) or None
