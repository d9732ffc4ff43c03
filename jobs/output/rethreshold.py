"""Apply other thresholds to the candidates that a run has stored. No model is loaded."""

from collections.abc import Iterable, Mapping

from devit_model.errors import UserError
from jobs.output.directory import OutputDirectory
from jobs.output.finalize import change_run, finalize_output
from jobs.output.run import RunRecord
from prototypes.annotations.structures import get_class_key
from prototypes.bank.header import read_header
from prototypes.bank.schema import ClassRecord
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.storage import StoragePath, Url


def rethreshold(
    out: Url,
    thresholds: Mapping[str, float] | None = None,
    *,
    bank: Url | None = None,
    multi_label: bool | None = None,
    progress: ProgressCallback = ignore_progress,
) -> int:
    """Change which of a run's stored candidates are accepted. Later runs of `label` keep these changes.

    Args:
        out: The output directory of `label`.
        thresholds: New thresholds by class name. They take precedence over those of `bank`.
        bank: A bank file to take thresholds from. Classes that neither argument names keep their threshold.
        multi_label: Whether an object may be accepted under several classes. None keeps the run's setting.
        progress: Called with (stage, done, total).

    Returns:
        The number of accepted detections in the output directory.

    Raises:
        UserError: No change is requested, a class is unknown, or a threshold is outside [0, 1].
    """
    output = OutputDirectory.open(out)
    if not (bank or thresholds) and multi_label is None:
        raise UserError(
            "no change is requested; pass --threshold CLASS=VALUE, --bank, --from-audit, --multi-label or "
            "--no-multi-label"
        )
    bank_classes = read_header(StoragePath.from_url(bank), "bank").classes if bank else []
    for name, value in (thresholds or {}).items():
        if not 0 <= value <= 1:
            raise UserError(f"{name} = {value}: a threshold must be between 0 and 1")

    def apply_changes(run: RunRecord) -> RunRecord:
        new_run = _apply_bank_thresholds(run, bank_classes, output.root).with_thresholds(
            {run.get_class_name(name, output.root): float(value) for name, value in (thresholds or {}).items()}
        )
        if multi_label is not None:
            new_run = new_run.with_changes(settings=run.settings.model_copy(update={"multi_label": multi_label}))
        return new_run

    change_run(output, apply_changes)
    return sum(stats.detection_count for stats in finalize_output(output, progress).values())


def _apply_bank_thresholds(run: RunRecord, bank_classes: Iterable[ClassRecord], location: StoragePath) -> RunRecord:
    """Set the current bank's thresholds from `bank_classes`, which have its own class names or else the output's."""
    banks = run.list_banks()
    current_bank = next(bank for bank in banks if bank.fingerprint == run.bank)
    output_names = run.map_class_names(current_bank)
    own_names = {get_class_key(name): name for name in output_names}
    thresholds = {}
    for record in bank_classes:
        if own_name := own_names.get(get_class_key(record.name)):
            thresholds[own_name] = record.threshold
        else:
            class_name = run.get_class_name(record.name, location)
            thresholds |= {name: record.threshold for name, target in output_names.items() if target == class_name}
    classes = [
        record.model_copy(update={"threshold": thresholds.get(record.name, record.threshold)})
        for record in current_bank.classes
    ]
    new_bank = current_bank.model_copy(update={"classes": classes})
    return run.with_changes(banks=[new_bank if bank is current_bank else bank for bank in banks])
