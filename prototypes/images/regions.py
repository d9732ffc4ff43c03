"""Crop a decoded image, also one of which only an overview is in memory."""

from PIL import Image

from prototypes.images.decoding import DecodedImage
from prototypes.images.geometry import Box

_OVERSAMPLING = 2  # A large raster is subsampled to this multiple of the result's size, and then filtered.


def render_region(image: DecodedImage, region: Box, max_side: int) -> Image.Image:
    """Render a region of an image. For a large raster, this reads only that region from the file.

    Args:
        image: The image, whose pixels may be reduced.
        region: In pixels of the full-size image. Any part outside the image is black.
        max_side: The maximum width and height of the result, in pixels.

    Returns:
        An RGB image.

    Raises:
        UserError: A large raster cannot be read.
    """
    left, top, right, bottom = map(round, region)
    box = (0, 0, image.width, image.height)
    pixels = image.pixels
    if image.windows:
        left_inside = min(max(left, 0), image.width - 1)
        top_inside = min(max(top, 0), image.height - 1)
        right_inside = min(max(right, left_inside + 1), image.width)
        bottom_inside = min(max(bottom, top_inside + 1), image.height)
        box = (left_inside, top_inside, right_inside, bottom_inside)
        pixels = image.windows.read_region(box, _OVERSAMPLING * max_side)
    scale = pixels.shape[1] / (box[2] - box[0])
    x0, y0, x1, y1 = (round((value - origin) * scale) for value, origin in zip(region, box[:2] * 2, strict=True))
    height, width = pixels.shape[:2]
    visible = pixels[max(y0, 0) : min(max(y1, y0 + 1), height), max(x0, 0) : min(max(x1, x0 + 1), width)]
    crop = Image.new("RGB", (max(x1 - x0, 1), max(y1 - y0, 1)))
    crop.paste(Image.fromarray(visible), (max(-x0, 0), max(-y0, 0)))
    crop.thumbnail((max_side, max_side))
    return crop
