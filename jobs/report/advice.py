"""Turn what is known about a run into a verdict on each class, and into the commands to run next."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jobs.audit.job import AuditResult
from jobs.review.strategies import MAX_REVIEW_COUNT
from prototypes.bank.schema import ClassRecord

MIN_RELIABLE_VALUE = 0.7  # Of precision and of recall.
_MIN_HELD_OUT_RECALL = 0.5  # Held-out precision is not judged, since unmarked objects lower it.
_FIRST_SAMPLE_SIZE = 30
_DEFECTS = {"precision": "false detections", "recall": "missed objects"}


class Verdict(NamedTuple):
    """How far the model's labels of one class can be trusted."""

    level: Literal["reliable", "promising", "doubtful", "unreliable", "unknown"]
    reason: str


class Step(NamedTuple):
    """A command to run, and why."""

    reason: str
    command: str


def judge_class(record: ClassRecord, accepted_count: int, measurement: Mapping[str, Any] | None) -> Verdict:
    """Judge one class.

    Args:
        record: The class, with the bank's held-out figures.
        accepted_count: Its detections in the run.
        measurement: Its row of `per_class`, from `audit` or `evaluate`, if there is one.

    Returns:
        `reliable` or `unreliable` if the intervals decide it; `promising` or `doubtful` if only an estimate does.
    """
    measurement = measurement or {}
    intervals = {name: interval for name in _DEFECTS if (interval := measurement.get(f"{name}_interval"))}
    values = {name: value for name in intervals if (value := measurement[name]) is not None}
    if defects := [_DEFECTS[name] for name, (_, upper) in intervals.items() if upper < MIN_RELIABLE_VALUE]:
        return Verdict("unreliable", f"Many {' and '.join(defects)}")
    if len(intervals) == len(_DEFECTS) and all(lower >= MIN_RELIABLE_VALUE for lower, _ in intervals.values()):
        return Verdict("reliable", "Precision and recall are high")
    if defects := [_DEFECTS[name] for name, value in values.items() if value < MIN_RELIABLE_VALUE]:
        return Verdict("doubtful", f"Probably many {' and '.join(defects)}")
    if values:
        return Verdict("promising", "Too few checked images to be sure")
    if record.recall is not None and record.recall < _MIN_HELD_OUT_RECALL:
        return Verdict("doubtful", "The bank misses most of its own examples")
    return Verdict("unknown", "Not measured" if accepted_count else "Nothing found")


def list_next_steps(
    output: str, verdicts: Mapping[str, Verdict], audit: AuditResult | None, is_measured: bool, has_images: bool
) -> list[Step]:
    """List the commands that advance a run.

    Args:
        output: The output directory, quoted for a shell.
        verdicts: By class name.
        audit: The result of `audit`, if the run has one.
        is_measured: Whether the verdicts rest on an audit or on ground truth.
        has_images: Whether any image is labeled.

    Returns:
        At least one step, in order.
    """

    def list_audit_steps(reason: str, count: int) -> list[Step]:
        command = f"devit review {output} --strategy random --count {min(count, MAX_REVIEW_COUNT)} --serve"
        return [Step(reason, command), Step("Estimate precision and recall from it.", f"devit audit {output}")]

    if not has_images:
        return [Step("No image is labeled. Check the state of the run.", f"devit status {output}")]
    if not is_measured:
        return list_audit_steps(
            "The quality of these labels is unmeasured. Correct a random sample.", _FIRST_SAMPLE_SIZE
        )
    if audit and (remaining_count := audit["skipped"] + audit["pending"]):
        return list_audit_steps("Finish correcting the random sample.", remaining_count)

    levels = {verdict.level for verdict in verdicts.values()}
    if levels & {"doubtful", "unreliable"}:
        steps = [
            Step(
                "Some classes are weak. Correct the images that the model is least sure of.",
                f"devit review {output} --serve",
            ),
            Step(
                "Build a bank from your examples and all corrections.",
                f"devit bank build EXAMPLES {output} --out new.safetensors",
            ),
            Step(
                "Label again with it. The corrections stay.",
                f"devit label IMAGES --bank new.safetensors --out {output} --on-bank-change relabel",
            ),
        ]
        if audit and not audit["thresholds_changed"]:
            reason = "Balance precision and recall on the audit's sample. This needs no model."
            steps.insert(0, Step(reason, f"devit rethreshold {output} --from-audit"))
        return steps
    if "promising" in levels and (audit is None or audit["more_images"]):
        count = audit["more_images"] if audit else _FIRST_SAMPLE_SIZE
        return list_audit_steps(
            "No class looks weak, but the intervals are wide. Correct a larger random sample.", count
        )
    return [
        Step(
            "No measured class is weak. Export a training set.",
            f"devit export {output} --format yolo --copy-images --to dataset",
        )
    ]
