"""The projects in `BANKS/projects/`. Each is `NAME.json`, with its unmodified image files in `NAME.images/`."""

import posixpath
import re
from collections.abc import Callable
from functools import lru_cache

from pydantic import ValidationError

from devit_model.errors import UserError
from jobs.serve.bank_store import DEFAULT_BANK, convert_storage_errors, is_valid_name
from jobs.serve.errors import ConflictError, NotFoundError
from jobs.serve.projects.records import Project, ProjectImage
from prototypes.images.decoding import is_image_name
from prototypes.storage import PathNotFoundError, StoragePath, compute_sha256

_PROJECT_SUFFIX = ".json"
_IMAGE_ID_LENGTH = 20
_DEFAULT_IMAGE_SUFFIX = ".jpg"  # The annotation readers need an image suffix, and the decoder ignores it.
_PARSED_PROJECT_COUNT = 4
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f]")


def compute_image_id(data: bytes) -> str:
    """Compute the id of the image file `data`."""
    return compute_sha256(data)[:_IMAGE_ID_LENGTH]


class ProjectStore:
    """Reads and writes projects by name. Every method may raise `UnavailableError`, and no message contains a path.

    Args:
        bank_directory: The directory of named banks.
    """

    def __init__(self, bank_directory: StoragePath) -> None:
        self._directory = bank_directory / "projects"

    def list_names(self) -> list[str]:
        """List the projects in sorted order."""
        with convert_storage_errors():
            files = self._directory.list_files()
        stems = (file.removesuffix(_PROJECT_SUFFIX) for file in files if file.endswith(_PROJECT_SUFFIX))
        return sorted(filter(is_valid_name, stems))

    def create_project(self, name: str) -> None:
        """Create the empty project `name`, or raise `ConflictError`."""
        if name == DEFAULT_BANK:
            raise ConflictError(f"the name {name} is reserved for the bank that the service starts with")
        with convert_storage_errors():
            if not self._get_project_file(name).create(Project().model_dump_json().encode()):
                raise ConflictError(f"the project {name} exists; open it, or choose another name")

    def read_project(self, name: str) -> Project:
        """Read the project `name`, or raise `NotFoundError`."""
        with convert_storage_errors():
            try:
                content = self._get_project_file(name).read()
            except PathNotFoundError:
                content = None
        return _parse_project(name, content)

    def update_project(self, name: str, edit: Callable[[Project], Project]) -> Project:
        """Apply an edit atomically, also among several gateways.

        Args:
            name: The project.
            edit: Returns the new project. It is called again if another write came in between.

        Returns:
            The new project.

        Raises:
            NotFoundError: The project does not exist.
            UserError: `edit` raised it.
        """
        outcome: Project | UserError

        def transform_content(content: bytes | None) -> bytes | None:
            nonlocal outcome
            try:
                outcome = edit(_parse_project(name, content))
            except UserError as error:  # It is not a storage error.
                outcome = error
                return None
            return outcome.model_dump_json(exclude_none=True).encode()

        with convert_storage_errors():
            self._get_project_file(name).update(transform_content)
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def delete_project(self, name: str) -> None:
        """Delete the project `name` and its images, but not its bank."""
        image_directory = self.get_image_directory(name)
        with convert_storage_errors():
            if not self._get_project_file(name).exists():
                raise _make_not_found_error(name)
            self._get_project_file(name).remove()
            for file_name in image_directory.list_files():
                (image_directory / file_name).remove()

    def add_image(self, name: str, image_name: str, data: bytes, size: tuple[int, int]) -> ProjectImage:
        """Store an image in a project, unless the project has the same content.

        Args:
            name: The project.
            image_name: The name that the client sent. It is never part of a path on the server.
            data: The file's content.
            size: The upright width and height.

        Returns:
            The project's image with this content.
        """
        image_id = compute_image_id(data)
        image_name = _CONTROL_CHARACTERS.sub("_", image_name)
        file_name = image_id + posixpath.splitext(image_name)[1].lower()
        file_name = file_name if is_image_name(file_name) else image_id + _DEFAULT_IMAGE_SUFFIX
        image = ProjectImage(id=image_id, name=image_name, file_name=file_name, width=size[0], height=size[1])
        stored_image = self.read_project(name).add_image(image).get_image(image_id)
        with convert_storage_errors():  # The file first, so that no project lists a missing image.
            (self.get_image_directory(name) / stored_image.file_name).write(data)
        return self.update_project(name, lambda project: project.add_image(stored_image)).get_image(image_id)

    def remove_image(self, name: str, image_id: str, revision: int) -> None:
        """Delete the image `image_id` of the project `name`, if its annotation still has `revision`."""
        image = self.read_project(name).get_image(image_id)
        self.update_project(name, lambda project: project.remove_image(image_id, revision))
        with convert_storage_errors():
            (self.get_image_directory(name) / image.file_name).remove()

    def read_image(self, name: str, image: ProjectImage) -> bytes:
        """Read the file of `image` in the project `name`."""
        with convert_storage_errors():
            try:
                return (self.get_image_directory(name) / image.file_name).read()
            except PathNotFoundError as error:
                raise NotFoundError(f"the file of {image.name} is missing; upload it again") from error

    def get_image_directory(self, name: str) -> StoragePath:
        """Get the directory of the image files of the project `name`."""
        return self._directory / f"{name}.images"

    def _get_project_file(self, name: str) -> StoragePath:
        return self._directory / f"{name}{_PROJECT_SUFFIX}"


@lru_cache(_PARSED_PROJECT_COUNT)  # Each tile and each poll reads the same content again.
def _parse_project(name: str, content: bytes | None) -> Project:
    if content is None:
        raise _make_not_found_error(name)
    try:
        return Project.model_validate_json(content)
    except ValidationError as error:
        raise UserError(f"the project {name} is damaged, or from a newer devit") from error


def _make_not_found_error(name: str) -> NotFoundError:
    return NotFoundError(f"no project is named {name}")
