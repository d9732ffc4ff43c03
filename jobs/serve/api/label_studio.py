"""The routes of a Label Studio ML backend."""

import asyncio
import logging
import time
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from devit_model.errors import UserError
from jobs.serve.api.state import AppState, BankName, State
from jobs.serve.bank_store import DEFAULT_BANK
from jobs.serve.errors import ServiceError
from jobs.serve.label_studio.config import RectangleControl, find_rectangle_control
from jobs.serve.limits import Reservation
from jobs.serve.messages import BankDescription, DetectRequest

router = APIRouter(tags=["Label Studio"])
logger = logging.getLogger("devit")

_MAX_CONCURRENT_TASKS = 4
_TASK_START_TIMEOUT_SECONDS = 75  # Label Studio's own timeout is 100 s, after which it discards all predictions.


class SetupRequest(BaseModel):
    """Label Studio sends this when a project connects to the backend."""

    config: str = Field(alias="schema", description="The project's labeling configuration.")


class LabelStudioTask(BaseModel):
    """One item of a project. Its data contains the image's URL."""

    id: int | None = None
    data: dict[str, Any]


class PredictRequest(BaseModel):
    """The tasks to predict, and their project's labeling configuration."""

    tasks: list[LabelStudioTask] = Field(min_length=1)
    label_config: str


@router.get("/health", name="health")
async def check_backend(state: State, bank: BankName = DEFAULT_BANK) -> dict[str, str]:
    """Check that the bank exists."""
    await state.get_bank_source(bank)
    return {"status": "UP"}


@router.post("/setup", name="setup")
async def set_up_project(body: SetupRequest, state: State, bank: BankName = DEFAULT_BANK) -> dict[str, str]:
    """Check that the project can show the bank's classes. The model version is the bank's fingerprint."""
    description = await state.replicas.describe_bank(await state.get_bank_source(bank))
    _match_project(body.config, description)
    return {"model_version": description.fingerprint}


@router.post("/webhook", name="webhook")
async def ignore_event(bank: BankName = DEFAULT_BANK) -> dict[str, str]:
    """Acknowledge an event. Label Studio subscribes each backend to all events, and counts an error as a failure."""
    return {"status": "ignored"}


@router.post("/predict", name="predict")
async def predict_tasks(body: PredictRequest, state: State, bank: BankName = DEFAULT_BANK) -> dict[str, Any]:
    """Predict each task. A failed task gets an empty list, so Label Studio stores nothing and requests it again."""
    source = await state.get_bank_source(bank)
    control = _match_project(body.label_config, await state.replicas.describe_bank(source))
    request = DetectRequest(source, classes=tuple(control.labels), masks=False)
    predictions: list[Any] = [[] for _ in body.tasks]
    failures: list[tuple[int | None, Exception]] = []
    pending_tasks = enumerate(body.tasks)
    deadline = time.monotonic() + _TASK_START_TIMEOUT_SECONDS

    async def process_tasks() -> None:
        for index, task in pending_tasks:
            try:
                predictions[index] = await _predict_task(state, task, control, request)
            except (UserError, ServiceError) as error:
                logger.warning("Label Studio's task %s: %s", task.id, error)
                failures.append((task.id, error.with_traceback(None)))  # The traceback would retain the image.
            if time.monotonic() > deadline:
                return

    await asyncio.gather(*(process_tasks() for _ in range(_MAX_CONCURRENT_TASKS)))
    if not any(predictions):
        raise failures[0][1]
    return {"results": predictions, "errors": [ascii(f"task {task_id}: {error}")[1:-1] for task_id, error in failures]}


async def _predict_task(
    state: AppState, task: LabelStudioTask, control: RectangleControl, request: DetectRequest
) -> dict[str, Any]:
    url = task.data.get(control.data_key)
    if not isinstance(url, str):
        raise UserError(f"the task's data has no URL under {control.data_key!r}")
    with Reservation(state.memory_budget) as reservation:
        result = await state.replicas.detect(await state.task_image_fetcher.fetch_image(url, reservation), request)
    return control.format_prediction(result)


def _match_project(config: str, bank: BankDescription) -> RectangleControl:
    try:
        return find_rectangle_control(config, [record.name for record in bank.classes])
    except UserError as error:
        logger.warning("Label Studio: %s", error)  # Label Studio shows its user only the status code.
        raise
