"""Rename, merge and drop the classes of an output. No model is loaded, and no stored candidate or box changes."""

from collections import Counter
from collections.abc import Mapping, Sequence

from devit_model.errors import UserError
from jobs.output.class_mapping import RemapStep, StoredLabel, make_undo_step, map_label
from jobs.output.directory import OutputDirectory
from jobs.output.finalize import change_run, finalize_output
from jobs.output.run import RunRecord
from prototypes.annotations.structures import COMPLETE, NEGATIVE, get_class_key, normalize_class_name
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.storage import StoragePath, Url


def remap(
    out: Url,
    mapping: Mapping[str, str] | None = None,
    *,
    drop: str | Sequence[str] = (),
    undo: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, int]:
    """Rename, merge or drop classes, in the model's detections and in the corrections. Later runs keep the changes.

    Args:
        out: The output directory of `label`.
        mapping: The new name of each class to rename. Classes that get the same name are merged. All entries apply
            at once, so two names can be swapped.
        drop: The classes to omit.
        undo: Cancel the last remap that is still in effect.
        progress: Called with (stage, done, total).

    Returns:
        The number of accepted detections of each of the output's classes.

    Raises:
        UserError: No change is requested, a class is unknown or named twice, or no class would remain.

    >>> remap("labels", {"kitten": "cat"}, drop=["unknown"])
    """
    dropped_names = [drop] if isinstance(drop, str) else drop
    requests = [*(mapping or {}).items(), *((name, None) for name in dropped_names)]
    if undo and requests:
        raise UserError("--undo cannot be combined with --map or --drop")
    if not (undo or requests):
        raise UserError("no change is requested; pass --map OLD=NEW, --drop NAME or --undo")
    output = OutputDirectory.open(out)

    def append_step(run: RunRecord) -> RunRecord:
        step = make_undo_step(run.remaps) if undo else _make_step(run, requests, output.root)
        if step is None:
            raise UserError(f"{output.root}: has no remap to undo")
        if not (undo or step.mapping):
            return run
        new_run = run.with_changes(remaps=[*run.remaps, step])
        if not new_run.classes:
            raise UserError(f"{output.root}: would have no class left")
        return new_run

    change_run(output, append_step)
    counts: Counter[str] = Counter()
    for stats in finalize_output(output, progress).values():
        counts.update(stats.class_counts)
    return {record.name: counts[record.name] for record in output.reload().run.classes}


def _make_step(run: RunRecord, requests: Sequence[tuple[str, str | None]], location: StoragePath) -> RemapStep:
    """Validate `requests`, pairs of a class and its new name or None. Those that are already in effect are omitted."""
    class_names = {get_class_key(record.name): record.name for record in run.classes}
    mapping: dict[str, str | None] = {}
    for name, new_name in requests:
        if new_name is not None and get_class_key(new_name) in ("", NEGATIVE, COMPLETE):
            raise UserError(f"{name}={new_name}: {new_name!r} is not a valid class name")
        if get_class_key(name) not in class_names and _is_in_effect(run.resolve_label(name), new_name, run):
            continue  # So that a command that was interrupted can be repeated.
        class_name = run.get_class_name(name, location)
        if class_name in mapping:
            raise UserError(f"the class {class_name!r} is named twice")
        mapping[class_name] = new_name and normalize_class_name(new_name)
    # A merged class has one spelling: that of the class that keeps its name, or else the first one requested.
    spellings = {key: name for key, name in class_names.items() if name not in mapping}
    for name, new_name in mapping.items():
        mapping[name] = new_name and spellings.setdefault(get_class_key(new_name), new_name)
    return RemapStep(mapping={name: new_name for name, new_name in mapping.items() if name != new_name})


def _is_in_effect(label: StoredLabel, new_name: str | None, run: RunRecord) -> bool:
    """Check whether `label` is a former class that earlier steps map to `new_name`."""
    current_name = map_label(label, run.remaps)
    return label.remap_index < len(run.remaps) and get_class_key(current_name or "") == get_class_key(new_name or "")
