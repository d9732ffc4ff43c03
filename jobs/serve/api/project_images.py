"""`/v1/projects/NAME/images`: upload, show and delete images, and read and write their boxes."""

import asyncio
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from jobs.serve.annotation import ImageAnnotation
from jobs.serve.api.page import create_image_router
from jobs.serve.api.projects import ImageSummary
from jobs.serve.api.state import BankName, State
from jobs.serve.projects.records import Project, ProjectImage
from jobs.serve.projects.store import compute_image_id
from jobs.serve.rendering import ImageFile, ImageRenderer

router = APIRouter(prefix="/v1/projects/{name}", tags=["Projects"])
_REQUEST_BODY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
_MAX_NAME_LENGTH = 255


async def _read_image_record(name: BankName, image_id: str, state: State) -> ProjectImage:
    return (await asyncio.to_thread(state.projects.read_project, name)).get_image(image_id)


StoredImage = Annotated[ProjectImage, Depends(_read_image_record)]


async def _locate_image(name: BankName, image: StoredImage, state: State) -> ImageFile:
    return ImageFile(image.id, (image.width, image.height), partial(state.projects.read_image, name, image))


router.include_router(create_image_router(_locate_image))


@router.post("/images", name="add_image", status_code=201, openapi_extra={"requestBody": _REQUEST_BODY})
async def add_image(
    name: BankName,
    file_name: Annotated[str, Query(min_length=1, max_length=_MAX_NAME_LENGTH)],
    request: Request,
    state: State,
) -> ImageSummary:
    """Store the body as an image. If the project has the same content, the response is that image."""
    data = await request.body()
    renderer: ImageRenderer = request.app.state.renderer
    size = await renderer.prepare_upload(await asyncio.to_thread(compute_image_id, data), data)
    return ImageSummary.from_image(await asyncio.to_thread(state.projects.add_image, name, file_name, data, size))


@router.delete("/images/{image_id}", name="delete_image", status_code=204)
async def delete_image(name: BankName, image_id: str, revision: int, state: State) -> None:
    """Delete an image and its boxes, unless they have changed since `revision`."""
    await asyncio.to_thread(state.projects.remove_image, name, image_id, revision)


@router.get("/images/{image_id}/annotation", name="show_annotation", response_model_exclude_none=True)
async def get_annotation(image: StoredImage) -> ImageAnnotation:
    """Get an image's boxes."""
    return image.annotation


@router.put("/images/{image_id}/annotation", name="save_annotation", response_model_exclude_none=True)
async def save_annotation(name: BankName, image_id: str, annotation: ImageAnnotation, state: State) -> ImageAnnotation:
    """Replace an image's boxes, unless they have changed since the given revision. New labels become classes."""
    edit = partial(Project.annotate_image, image_id=image_id, annotation=annotation)
    project = await asyncio.to_thread(state.projects.update_project, name, edit)
    return project.get_image(image_id).annotation
