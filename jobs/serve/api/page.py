"""The editor's static files and image routes, which the service and `devit review --serve` share."""

import pathlib
from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Path, Request, Response
from starlette.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from jobs.serve.rendering import MAX_TILE_LEVEL, ImageFile, ImageRenderer

_PAGE_DIRECTORY = pathlib.Path(__file__).parent.parent / "page"
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)
_JPEG_MEDIA_TYPE = "image/jpeg"
_JPEG_ROUTE_OPTIONS: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {_JPEG_MEDIA_TYPE: {}}}},
}
_TileIndex = Annotated[int, Path(ge=0)]


class _RevalidatedFiles(StaticFiles):
    """Makes browsers revalidate each module, so that an upgrade cannot mix cached modules with new ones."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "no-cache"
        return response


def mount_page(app: FastAPI, mode: Literal["projects", "review"]) -> None:
    """Serve the editor at `/` of `app`, and its files below `/page`. `mode` selects the API that it calls."""
    html = (_PAGE_DIRECTORY / "index.html").read_text(encoding="utf-8").replace("{{ mode }}", mode)

    @app.get("/", name="page", include_in_schema=False)
    async def get_page() -> HTMLResponse:
        return HTMLResponse(html, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})

    app.mount("/page", _RevalidatedFiles(directory=_PAGE_DIRECTORY), name="assets")


def create_image_router(locate_image: Callable[..., Any]) -> APIRouter:
    """Create the routes that render an image with the application's `state.renderer`.

    Args:
        locate_image: A FastAPI dependency that returns the `ImageFile` of the path parameter `image_id`.

    Returns:
        The router.
    """
    router = APIRouter(prefix="/images/{image_id}")

    @router.get("/views/{view_name}", name="show_image", **_JPEG_ROUTE_OPTIONS)
    async def get_view(
        request: Request, file: Annotated[ImageFile, Depends(locate_image)], view_name: Literal["preview", "thumbnail"]
    ) -> Response:
        """Get the upright image as a JPEG of at most 2,048 or 160 pixels."""
        renderer: ImageRenderer = request.app.state.renderer
        return Response(await renderer.render_view(file, view_name), media_type=_JPEG_MEDIA_TYPE)

    @router.get("/tiles/{level}/{column}/{row}", name="show_tile", **_JPEG_ROUTE_OPTIONS)
    async def get_tile(
        request: Request,
        file: Annotated[ImageFile, Depends(locate_image)],
        level: Annotated[int, Path(ge=0, le=MAX_TILE_LEVEL)],
        column: _TileIndex,
        row: _TileIndex,
    ) -> Response:
        """Get a JPEG tile of 1,024 pixels, of the upright image reduced by a factor of 2^level."""
        renderer: ImageRenderer = request.app.state.renderer
        return Response(await renderer.render_tile(file, level, column, row), media_type=_JPEG_MEDIA_TYPE)

    return router
