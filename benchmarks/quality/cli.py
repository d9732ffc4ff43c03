"""The command line of the quality benchmark."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
from typer import Argument, Option

from benchmarks.quality.forward_cache import enable_forward_cache
from benchmarks.quality.studies import DEFAULT_STUDY, STUDIES
from benchmarks.quality.task import FewShotTask, StudyResult
from devit_model.backends.options import Precision
from prototypes.bank.models import DEFAULT_MODEL

_DEFAULT_WORK_DIRECTORY = Path("build/quality")
_CORE_COUNT = len(os.sched_getaffinity(0))


def run_studies(
    tasks: Annotated[Path, Argument(help="A directory of tasks, each with the COCO datasets support/ and query/.")],
    work: Annotated[
        Path, Option(help="Caches banks, features and results. Empty it after changing the code.")
    ] = _DEFAULT_WORK_DIRECTORY,
    study: Annotated[
        list[str] | None, Option(help=f"Repeatable: any of {', '.join(STUDIES)}. Default: {DEFAULT_STUDY}.")
    ] = None,
    only: Annotated[list[str] | None, Option(help="Repeatable: a task's name. Default: all tasks.")] = None,
    model: Annotated[str, Option(help="As for `devit bank build`.")] = DEFAULT_MODEL,
    effort: Annotated[float | None, Option(help="As for `devit bank build`.")] = None,
    tta: Annotated[int, Option("--tta", "--turns", help="As for `devit label`.")] = 1,
    precision: Annotated[Precision, Option(help="For both building and detection.")] = "auto",
    steps: Annotated[int | None, Option(help="As for `devit distill`. Default: its time limit.")] = None,
    sample_size: Annotated[int | None, Option(help="As for `devit distill`.")] = None,
    workers: Annotated[int, Option(help="The number of single-threaded processes.")] = _CORE_COUNT,
) -> None:
    """Run studies of label quality on few-shot tasks, and print a Markdown table for each. A rerun resumes."""
    task_names = only or sorted(path.name for path in tasks.iterdir() if path.is_dir())
    distill_settings = {name: value for name, value in {"steps": steps, "sample_size": sample_size}.items() if value}
    selected_tasks = [
        FewShotTask(tasks / name, work, model, effort, tta, precision, distill_settings) for name in task_names
    ]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=_initialize_worker, initargs=(work,)) as executor:
        # All studies are submitted before any is awaited, so that no worker idles between them.
        results_by_study = {
            study_name: executor.map(partial(_run_study, study_name), selected_tasks)
            for study_name in study or [DEFAULT_STUDY]
        }
        for study_name, results in results_by_study.items():
            _print_table(study_name, {name: result for name, result in zip(task_names, results, strict=True) if result})


def _initialize_worker(work_directory: Path) -> None:
    torch.set_num_threads(1)
    enable_forward_cache(work_directory / "encodings")


def _run_study(study_name: str, task: FewShotTask) -> StudyResult:
    """Run a study on one task, unless its result is stored."""
    result_file = task.work_directory / f"{task.file_prefix}-tta{task.tta}-{study_name}.json"
    if not result_file.exists():
        result_file.write_text(json.dumps(STUDIES[study_name](task)))
    result_json = result_file.read_text()
    print(study_name, task.name, result_json, file=sys.stderr, flush=True)
    return json.loads(result_json)


def _print_table(title: str, results_by_task: dict[str, StudyResult]) -> None:
    """Print a row for each metric, with a column for each task and one for their mean."""
    header = [title, *results_by_task, "mean"]
    print("\n|", " | ".join(header), "|")
    print("|---" * len(header) + "|")
    for metric_name in next(iter(results_by_task.values()), {}):
        values = [result[metric_name] for result in results_by_task.values()]
        decimal_count = 1 if max(values) >= 10 else 2
        cells = [f"{value:.{decimal_count}f}" for value in [*values, fmean(values)]]
        print("|", " | ".join([metric_name, *cells]), "|")
