"""`/v1/banks`: create, list, download and delete banks, and cancel their builds."""

import asyncio
import posixpath
from http import HTTPStatus
from typing import Annotated, Literal

from fastapi import APIRouter, File, Query, Response, UploadFile
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from devit_model.errors import UserError
from jobs.serve.api.state import AppState, BankName, State, Thresholds
from jobs.serve.bank_store import DEFAULT_BANK, BankStore
from jobs.serve.errors import NotFoundError
from jobs.serve.messages import BuildProgress, BuildRequest, is_fitted_bank
from prototypes.bank.schema import ClassRecord, ModelRecord

router = APIRouter(prefix="/v1/banks", tags=["Banks"])
_BINARY_MEDIA_TYPE = "application/octet-stream"


class BankResponse(BaseModel):
    """A bank's classes, and the status of its latest build."""

    name: str
    status: Literal["ready", "building", "failed"] = Field(default="ready", description="Of the latest build.")
    error: str | None = None
    progress: BuildProgress | None = Field(default=None, description="Of a running build, once it has started.")
    model: str | None = None
    fitted: bool = Field(default=False, description="Whether the bank was fitted to its examples.")
    version: str | None = Field(default=None, description="An opaque value that changes with the bank's file.")
    classes: list[ClassRecord] = Field(default=[], description="If there are any, the bank can be queried.")
    notes: list[str] = Field(default=[], description="In the response to an upload: notes on reading the examples.")


class BankListResponse(BaseModel):
    """All banks, the default bank first."""

    banks: list[BankResponse]


@router.get("", name="list_banks")
async def list_banks(state: State) -> BankListResponse:
    """List all banks, including those whose build is running or has failed."""
    names = await asyncio.to_thread(state.store.list_names)
    banks = await asyncio.gather(*(describe_bank(state, name) for name in names))
    return BankListResponse(banks=[bank for bank in banks if bank])


@router.get("/{name}", name="show_bank")
async def get_bank(name: BankName, state: State) -> BankResponse:
    """Get a bank's classes and thresholds, and the status of its build."""
    bank = await describe_bank(state, name)
    if bank is None:
        raise NotFoundError(f"no bank is named {name}")
    return bank


@router.put(
    "/{name}",
    name="create_bank",
    status_code=201,
    responses={202: {"model": BankResponse, "description": "Fitting has started."}},
)
async def create_bank(
    name: BankName,
    files: Annotated[list[UploadFile], File(description="Annotations and their images; or a zip of them.")],
    state: State,
    response: Response,
    fit: Annotated[bool, Query(description="Fit to the examples. Returns at once: poll the bank's status.")] = False,
    replace: Annotated[bool, Query(description="Replace a bank of this name, once the new one is ready.")] = False,
) -> BankResponse:
    """Build a bank from examples, in any format that `devit bank build` reads."""
    contents = {}
    for file in files:
        if not file.filename or file.filename in contents:
            raise UserError(f"the file name {file.filename!r} is empty or repeated; use unique names, or upload a zip")
        contents[file.filename] = await file.read()
    build_task = await asyncio.shield(
        state.build_scheduler.start_build(name, BuildRequest(contents, fit), replace, is_polled=fit)
    )
    if fit:
        response.status_code = HTTPStatus.ACCEPTED.value
        response.headers["Location"] = name
        return await get_bank(name, state)
    result = await asyncio.shield(build_task)
    if isinstance(result, Exception):
        raise result
    return (await get_bank(name, state)).model_copy(update={"notes": result})


@router.get(
    "/{name}/file",
    name="download_bank",
    response_class=Response,
    responses={200: {"content": {_BINARY_MEDIA_TYPE: {}}}},
)
async def download_bank(
    name: BankName,
    state: State,
    thresholds: Annotated[str, Query(description="A JSON object: thresholds for the copy, by class.")] = "{}",
) -> Response:
    """Download the bank's file, for `devit label --bank`."""
    try:
        parsed_thresholds = TypeAdapter(Thresholds).validate_json(thresholds)
    except ValidationError as error:
        raise UserError("thresholds must be a JSON object with a number above 0 and up to 1 for each class") from error
    content = await asyncio.to_thread(state.store.read_bank, name, parsed_thresholds)
    headers = {"Content-Disposition": f'attachment; filename="{name}.safetensors"'}
    return Response(content, headers=headers, media_type=_BINARY_MEDIA_TYPE)


@router.delete("/{name}", name="delete_bank", status_code=204)
async def delete_bank(name: BankName, state: State) -> None:
    """Delete a bank, or the record of its failed build."""
    await asyncio.to_thread(state.store.delete_bank, name)


@router.delete("/{name}/build", name="cancel_build", status_code=204)
async def cancel_build(name: BankName, state: State) -> None:
    """Stop a running build. The previous bank of that name stays."""
    await asyncio.to_thread(state.store.cancel_build, name)


async def describe_bank(state: AppState, name: str) -> BankResponse | None:
    """Describe the bank `name` of the gateway `state`. The result is None if it has neither a file nor a build."""
    try:
        if name != DEFAULT_BANK:
            return await asyncio.to_thread(_describe_stored_bank, state.store, name)
        # The authors' files have no header, so a replica describes the default bank.
        source = await state.get_bank_source(name)
        description = await state.replicas.describe_bank(source)
    except NotFoundError:
        return None
    except UserError as error:
        return BankResponse(name=name, status="failed", error=str(error))
    return BankResponse(
        name=name,
        model=_get_model_name(description.model),
        classes=description.classes,
        fitted=description.is_fitted,
        version=source.version,
    )


def _describe_stored_bank(store: BankStore, name: str) -> BankResponse | None:
    record = store.read_build_record(name)  # Read first, because a build writes its bank before it removes this.
    bank = BankResponse(name=name)
    if record:
        bank.status = "failed" if record.error else "building"
        bank.error = record.error
        bank.progress = record.progress
    try:
        header = store.read_bank_header(name)
        bank.version = store.get_source(name).version
    except NotFoundError:
        return bank if record else None
    bank.model = _get_model_name(header.model)
    bank.classes = header.classes
    bank.fitted = is_fitted_bank(header)
    return bank


def _get_model_name(model: ModelRecord) -> str:
    """Get a shipped model's name, or the base name of a model's path or URL."""
    return posixpath.basename(model.public_name.partition("?")[0])
