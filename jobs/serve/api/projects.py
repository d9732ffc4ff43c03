"""`/v1/projects`: create, list, export and delete projects, and edit their classes."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import IO

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse

from jobs.serve.annotation import ClassName
from jobs.serve.api.banks import BankResponse, describe_bank
from jobs.serve.api.state import BankName, State
from jobs.serve.limits import MAX_BODY_BYTES
from jobs.serve.projects.coco import write_archive
from jobs.serve.projects.records import Project, ProjectBuild, ProjectImage

router = APIRouter(prefix="/v1/projects", tags=["Projects"])
_ZIP_MEDIA_TYPE = "application/zip"
_CHUNK_BYTES = 2**20


class ImageSummary(BaseModel):
    """An image, without its boxes."""

    id: str
    name: str
    width: int
    height: int
    revision: int
    box_count: int

    @classmethod
    def from_image(cls, image: ProjectImage) -> ImageSummary:
        """Summarize `image`."""
        fields = image.model_dump(include={"id", "name", "width", "height"})
        return cls(**fields, revision=image.annotation.revision, box_count=len(image.annotation.boxes))


class ProjectResponse(BaseModel):
    """A project's classes and images."""

    name: str
    classes: list[str]
    box_counts: dict[str, int] = Field(description="By class, and for `_negative`.")
    images: list[ImageSummary]
    examples_revision: int = Field(description="If the build has another, the bank lacks the latest edits.")
    build: ProjectBuild | None = Field(description="The project's latest successful build.")
    bank: BankResponse | None = Field(description="The bank with the project's name.")
    max_image_bytes: int = MAX_BODY_BYTES

    @classmethod
    def from_project(cls, name: str, project: Project, bank: BankResponse | None) -> ProjectResponse:
        """Describe `project`, which is stored as `name`, with its `bank`."""
        return cls(
            name=name,
            classes=project.classes,
            box_counts=Counter(box.label for image in project.images for box in image.annotation.boxes),
            images=[ImageSummary.from_image(image) for image in project.images],
            examples_revision=project.examples_revision,
            build=project.build,
            bank=bank,
        )


class ProjectListResponse(BaseModel):
    """The names of all projects."""

    projects: list[str]


class ClassRequest(BaseModel):
    """The name of a class."""

    name: ClassName


class RenameRequest(ClassRequest):
    """A class, and its new name."""

    new_name: ClassName


@router.get("", name="list_projects")
async def list_projects(state: State) -> ProjectListResponse:
    """List the projects."""
    return ProjectListResponse(projects=await asyncio.to_thread(state.projects.list_names))


@router.put("/{name}", name="create_project", status_code=201)
async def create_project(name: BankName, state: State) -> ProjectResponse:
    """Create an empty project. Its bank will have the same name."""
    await asyncio.to_thread(state.projects.create_project, name)
    return await get_project(name, state)


@router.get("/{name}", name="show_project")
async def get_project(name: BankName, state: State) -> ProjectResponse:
    """Get a project's classes and images, and the warnings of its latest build."""
    bank = await describe_bank(state, name)  # First, because a build updates the project before its own status.
    return ProjectResponse.from_project(name, await asyncio.to_thread(state.projects.read_project, name), bank)


@router.delete("/{name}", name="delete_project", status_code=204)
async def delete_project(name: BankName, state: State) -> None:
    """Delete a project with its images and boxes. Its bank stays."""
    await asyncio.to_thread(state.projects.delete_project, name)


@router.get(
    "/{name}/export",
    name="export_project",
    response_class=Response,
    responses={200: {"content": {_ZIP_MEDIA_TYPE: {}}}},
)
async def export_project(name: BankName, state: State) -> Response:
    """Download the images and a COCO file of their boxes, for `devit bank build`."""
    project = await asyncio.to_thread(state.projects.read_project, name)
    file = tempfile.TemporaryFile()  # noqa: SIM115 - The response closes it.
    read_image = partial(state.projects.read_image, name)
    await asyncio.to_thread(write_archive, project, read_image, state.settings.bands, file)
    headers = {"Content-Disposition": f'attachment; filename="{name}.zip"', "Content-Length": str(file.tell())}
    return StreamingResponse(_stream_file(file), headers=headers, media_type=_ZIP_MEDIA_TYPE)


@router.post("/{name}/classes", name="add_class", status_code=204)
async def add_class(name: BankName, body: ClassRequest, state: State) -> None:
    """Add a class, unless the project has it."""
    await asyncio.to_thread(state.projects.update_project, name, lambda project: project.add_classes([body.name]))


@router.patch("/{name}/classes", name="rename_class", status_code=204)
async def rename_class(name: BankName, body: RenameRequest, state: State) -> None:
    """Rename a class in all images."""
    edit = partial(Project.replace_class, name=body.name, new_name=body.new_name)
    await asyncio.to_thread(state.projects.update_project, name, edit)


@router.delete("/{name}/classes", name="delete_class", status_code=204)
async def delete_class(name: BankName, class_name: str, state: State) -> None:
    """Delete a class, and its boxes in all images."""
    edit = partial(Project.replace_class, name=class_name, new_name=None)
    await asyncio.to_thread(state.projects.update_project, name, edit)


def _stream_file(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")
