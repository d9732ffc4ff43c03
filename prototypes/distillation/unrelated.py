"""Images from outside any collection's domain, from which a student learns to detect nothing there."""

from importlib.resources import files

from prototypes.images.decoding import DecodedImage, decode_image

# Photographs, textures, documents, and medical and astronomical images that scikit-image installs.
UNRELATED_IMAGE_NAMES = (
    "astronaut.png",
    "brick.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "gravel.png",
    "horse.png",
    "ihc.png",
    "moon.png",
    "motorcycle_left.png",
    "page.png",
    "retina.jpg",
    "rocket.jpg",
)


def read_unrelated_image(name: str) -> DecodedImage:
    """Decode the image `name`, one of `UNRELATED_IMAGE_NAMES`."""
    return decode_image((files("skimage.data") / name).read_bytes())
