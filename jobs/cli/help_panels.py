"""Group the options in `--help` into panels, with the common ones first."""

from typing import Any

from typer.core import TyperCommand

ARGUMENTS_PANEL = "Arguments"
COMMON_PANEL = "Options"
AUTHORS_PANEL = "The DE-ViT authors' checkpoints"

# The panel of each settings field, in the order of display. Any other field is in `COMMON_PANEL`.
_FIELDS_BY_PANEL = {
    "Device": {"device", "precision", "workers", "gpus", "gpu", "threads"},
    "Detection": {"tta", "tile", "bands", "max_detections", "score_threshold", "top_k", "min_size", "max_size"},
    "Reruns and failures": {
        "on_bank_change",
        "retry_errors",
        "recheck",
        "prune",
        "force",
        "keep_going",
        "retry_timeout",
        "image_timeout",
        "model_timeout",
        "max_error_rate",
    },
    "Sources and shards": {
        "uri_column",
        "image_column",
        "fps",
        "source_requester_pays",
        "source_endpoint",
        "source_region",
        "source_anonymous",
        "shard_size",
    },
    "Scaling": {"min_replicas", "max_replicas", "queue"},
    AUTHORS_PANEL: {"proposals", "clustering", "sampled_boxes"},
    "Ablations": {"classify", "propagate"},
}
_PANEL_ORDER = [ARGUMENTS_PANEL, COMMON_PANEL, *_FIELDS_BY_PANEL]


def get_field_panel(field_name: str) -> str:
    """Return the title of the panel that lists the settings field `field_name`."""
    return next((panel for panel, names in _FIELDS_BY_PANEL.items() if field_name in names), COMMON_PANEL)


class PanelCommand(TyperCommand):
    """A command whose help is plain text in panels. Typer's rich tables truncate flags and give them a value type."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the parameters of the context `ctx` to `formatter`, one section per panel."""
        rows_by_panel: dict[str, list[tuple[str, str]]] = {panel: [] for panel in _PANEL_ORDER}
        for parameter in self.get_params(ctx):
            default_panel = ARGUMENTS_PANEL if parameter.param_type_name == "argument" else COMMON_PANEL
            panel = getattr(parameter, "rich_help_panel", None) or default_panel
            if row := parameter.get_help_record(ctx):
                usage, description = row
                # A repeatable option takes one value at a time, not a list.
                rows_by_panel[panel].append((usage.replace("<list[str]>", "<str>"), description))
        for panel, rows in rows_by_panel.items():
            if rows:
                with formatter.section(panel):
                    formatter.write_dl(rows)
