"""Combine the run that an output holds with the one that `label` is about to start."""

from typing import Any

from devit_model.errors import UserError
from jobs.output.run import PER_RUN_SETTINGS, BankChangePolicy, BankRecord, RunRecord

_MAX_LISTED_CLASSES = 5
_SHORT_FINGERPRINT_LENGTH = 12
_NEW_OUTPUT_ADVICE = "choose another --out"


def merge_runs(stored: RunRecord, requested: RunRecord, policy: BankChangePolicy, location: object) -> RunRecord:
    """Make the run that an output has once another invocation of `label` has joined it.

    Args:
        stored: The output's run.
        requested: The bank, model, settings and columns of the invocation.
        policy: What happens to the rows of other banks. With "error", an earlier choice stays in effect.
        location: The output directory, for error messages.

    Returns:
        `stored`, with the requested bank as its current one, and with the requested columns. It keeps its thresholds,
        and its `multi_label` unless `requested` sets that explicitly.

    Raises:
        UserError: The rows of the two runs cannot share an output, or the bank differs and `policy` is "error".
    """
    if difference := _describe_difference(stored, requested, policy):
        raise UserError(f"{location}: holds a run with {difference}")
    banks = {bank.fingerprint: bank for bank in stored.list_banks()}
    if policy != "error":
        banks = {key: bank.model_copy(update={"relabel": policy == "relabel"}) for key, bank in banks.items()}
    current_bank = banks.get(requested.bank) or _make_bank_record(stored, requested)
    banks[requested.bank] = current_bank.model_copy(update={"relabel": False, "retired": False})
    is_explicit = "multi_label" in requested.settings.model_fields_set
    multi_label = (requested if is_explicit else stored).settings.multi_label
    return stored.with_changes(
        bank=requested.bank,
        banks=list(banks.values()),
        model=current_bank.model,
        settings=current_bank.settings.model_copy(
            update={"device": requested.settings.device, "multi_label": multi_label}
        ),
        validation=requested.validation,
        columns=requested.columns,
    )


def shorten_fingerprint(fingerprint: str) -> str:
    """Abbreviate a bank's `fingerprint` for a message."""
    return fingerprint[:_SHORT_FINGERPRINT_LENGTH]


def _describe_difference(stored: RunRecord, requested: RunRecord, policy: BankChangePolicy) -> str | None:
    """Describe `stored` by what prevents `requested` from joining it, with the remedy. None if nothing does."""
    if stored.bank != requested.bank and policy == "error":
        names = ", ".join(record.name for record in stored.classes[:_MAX_LISTED_CLASSES])
        return (
            f"another bank ({shorten_fingerprint(stored.bank)}, with the classes {names}; this one is "
            f"{shorten_fingerprint(requested.bank)}); pass --on-bank-change keep to use it for new images only, "
            f"pass --on-bank-change relabel to label all images again, or {_NEW_OUTPUT_ADVICE}"
        )
    requested_types = dict(requested.columns)
    for name, type_name in stored.columns:
        if requested_types.get(name) != type_name:
            difference = f"has as {requested_types[name]}" if name in requested_types else "lacks"
            return (
                f"other manifest columns: {name} ({type_name}), which this source {difference}. Columns can only be "
                f"added; restore it, or {_NEW_OUTPUT_ADVICE}"
            )
    known_bank = next((bank for bank in stored.list_banks() if bank.fingerprint == requested.bank), None)
    if known_bank and known_bank.model.weights != requested.model.weights:
        return (
            f"the model {known_bank.model.name}, whose weights are not those of {requested.model.name}; "
            f"{_NEW_OUTPUT_ADVICE}"
        )
    # A new bank may bring another model and other settings, but `masks` determines the schema of every file.
    fixed_settings = _get_fixed_settings(known_bank) if known_bank else {"masks": stored.settings.masks}
    requested_settings = _get_fixed_settings(requested)
    differences = [
        f"{name} = {value}, not {requested_settings[name]}"
        for name, value in fixed_settings.items()
        if value != requested_settings[name]
    ]
    return "; ".join([*differences, _NEW_OUTPUT_ADVICE]) if differences else None


def _get_fixed_settings(record: RunRecord | BankRecord) -> dict[str, Any]:
    """Get the settings that a rerun must repeat. Where the model's configuration resolves one, use its value."""
    config = record.model.config
    return {name: getattr(config, name, value) for name, value in record.settings if name not in PER_RUN_SETTINGS}


def _make_bank_record(stored: RunRecord, requested: RunRecord) -> BankRecord:
    """Record a new bank. If it has a class name that a remap has replaced, that remap and later ones apply to it."""
    remap_index = min(stored.resolve_label(record.name).remap_index for record in requested.classes)
    return BankRecord(
        fingerprint=requested.bank,
        classes=requested.classes,
        model=requested.model,
        settings=requested.settings,
        remap_index=remap_index,
    )
