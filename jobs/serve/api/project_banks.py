"""The routes that connect a project with banks: building, thresholds and suggestions."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from devit_model.errors import UserError
from jobs.serve.annotation import LabeledBox, select_suggestions
from jobs.serve.api.banks import BankResponse, get_bank
from jobs.serve.api.project_images import StoredImage
from jobs.serve.api.state import AppState, BankName, State, Thresholds
from jobs.serve.errors import NotFoundError
from jobs.serve.messages import BuildRequest, BuildResult, is_fitted_bank
from jobs.serve.projects.coco import ANNOTATIONS_NAME, locate_issues, serialize_examples
from jobs.serve.projects.records import Project, ProjectBuild
from prototypes.annotations.structures import NEGATIVE

router = APIRouter(prefix="/v1/projects/{name}", tags=["Projects"])


class SuggestionRequest(BaseModel):
    """The bank that suggests boxes."""

    bank: BankName
    thresholds: Thresholds = Field(default={}, description="They replace the bank's for this request, by class.")


class SuggestionResponse(BaseModel):
    """The accepted detections, in order of descending score."""

    suggestions: list[LabeledBox]


@router.post("/build", name="build_project", status_code=202)
async def build_project(
    name: BankName,
    state: State,
    fit: Annotated[bool, Query(description="Fit to the examples.")] = False,
    replace: Annotated[bool, Query(description="Replace a bank of this name that the project did not build.")] = False,
) -> BankResponse:
    """Start to build the bank with the project's name, from its current boxes. Poll `/v1/banks/NAME`."""
    project = await asyncio.to_thread(state.projects.read_project, name)
    if all(box.label == NEGATIVE for image in project.images for box in image.annotation.boxes):
        raise UserError("the project has no examples; draw a box around at least one object")
    annotations = serialize_examples(project, {image.id: image.file_name for image in project.images})
    request = BuildRequest({ANNOTATIONS_NAME: annotations}, fit, state.projects.get_image_directory(name).url)
    start = state.build_scheduler.start_build(
        name,
        request,
        replace or project.build is not None,
        is_polled=True,
        on_stored=partial(_record_build, state, name, project),
    )
    await asyncio.shield(start)
    return await get_bank(name, state)


@router.patch("/thresholds", name="set_thresholds")
async def set_thresholds(name: BankName, thresholds: Thresholds, state: State) -> BankResponse:
    """Set thresholds in the project's bank, by class. A training-free rebuild keeps them."""
    if (await asyncio.to_thread(state.projects.read_project, name)).build is None:
        raise NotFoundError(f"the project {name} has not built a bank yet")
    async with state.threshold_lock:
        old_source = await state.get_bank_source(name)
        await asyncio.to_thread(state.store.set_thresholds, name, thresholds)
        state.candidate_cache.replace_bank(old_source, await state.get_bank_source(name))
        await asyncio.to_thread(state.projects.update_project, name, lambda project: project.set_thresholds(thresholds))
    return await get_bank(name, state)


@router.post("/images/{image_id}/suggestions", name="suggest_boxes")
async def suggest_boxes(
    name: BankName, image: StoredImage, body: SuggestionRequest, state: State
) -> SuggestionResponse:
    """Detect objects in a project's image. A repeated request with other thresholds does not run the model."""
    source = await state.get_bank_source(body.bank)
    read_image = partial(state.projects.read_image, name, image)
    candidates = await state.candidate_cache.get_candidates(source, image.id, read_image)
    bank = await get_bank(body.bank, state)
    thresholds = {record.name: body.thresholds.get(record.name, record.threshold) for record in bank.classes}
    return SuggestionResponse(suggestions=select_suggestions(candidates, thresholds, state.settings.multi_label))


def _record_build(state: AppState, name: str, built_project: Project, result: BuildResult) -> None:
    """Record the build of `built_project`, which may since have been edited, and restore the user's thresholds."""
    header = state.store.read_bank_header(name)
    build = ProjectBuild(
        examples_revision=built_project.examples_revision,
        is_fitted=is_fitted_bank(header),
        thresholds={record.name: record.threshold for record in header.classes},
        warnings=locate_issues(built_project, result.label_issues),
        notes=result.notes,
    )
    with suppress(NotFoundError):  # The project was deleted during the build.
        if thresholds := state.projects.update_project(name, lambda project: project.record_build(build)).thresholds:
            state.store.write_bank(name, state.store.read_bank(name, thresholds))
