"""Select the bands of an array of samples, and render them as an 8-bit image."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from prototypes.images.bands import Bands, format_bands
from prototypes.images.limits import ImageError
from prototypes.images.sample_scaling import find_valid_pixels, scale_samples

_MIN_OPAQUE_FRACTION = 0.5  # Of the pixels that a georeferenced image's alpha band does not hide.


@dataclass(frozen=True)
class Raster:
    """The selected bands of an image, in their stored dtype and orientation."""

    samples: NDArray[Any]  # [height, width, 1 or 3]
    alpha: NDArray[Any] | None = None  # [height, width]
    is_premultiplied: bool = False
    nodata: float | None = None
    valid_mask: NDArray[np.bool_] | None = None  # [height, width]
    is_white_zero: bool = False
    is_packed: bool = False  # The samples have fewer than 8 bits.
    sample_range: tuple[float, float] | None = None  # The values that map to 0 and 255. None: computed from `samples`.

    @property
    def needs_scaling(self) -> bool:
        return self.samples.dtype != np.uint8 or self.is_packed

    def compute_valid_mask(self) -> NDArray[np.bool_] | None:
        """Return which pixels have data and are not transparent, shape [height, width]. None if all must have data."""
        masks = [] if self.valid_mask is None else [self.valid_mask]
        if self.alpha is not None:
            masks.append(self.alpha > 0)
        if self.nodata is not None or self.samples.dtype.kind == "f":
            masks.append(find_valid_pixels(self.samples, self.nodata))
        return reduce(np.logical_and, masks) if masks else None

    def render_opaque(self) -> NDArray[np.uint8]:
        """Convert to 8-bit RGB on a white background, shape [height, width, 3]. It may be a view of `samples`."""
        if self.alpha is None and self.samples.shape[2] == 3:
            return self._render_bands(self.valid_mask)
        return np.array(composite_on_white(self.render()))

    def render(self) -> Image.Image:
        """Convert to an image of mode L, LA, RGB or RGBA. Unsigned 8-bit samples keep their values."""
        alpha = None if self.alpha is None else scale_alpha(self.alpha)
        pixels = self._render_bands(self.valid_mask if alpha is None else alpha > 0)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if alpha is None:
            return image
        mode = image.mode + ("a" if self.is_premultiplied else "A")
        return Image.merge(mode, [*image.split(), Image.fromarray(alpha)]).convert(mode.upper())

    def _render_bands(self, valid_mask: NDArray[np.bool_] | None) -> NDArray[np.uint8]:
        if self.needs_scaling:
            return scale_samples(self.samples, self.nodata, valid_mask, self.is_white_zero, self.sample_range)
        return 255 - self.samples if self.is_white_zero else self.samples


def get_band_indices(band_count: int, alpha_index: int | None, bands: Bands | None) -> list[int]:
    """Resolve a band selection for one image.

    Args:
        band_count: The number of bands in the image, including alpha.
        alpha_index: The 0-based index of its alpha band, if it has one.
        bands: The selection. None selects the first three bands other than alpha, or the first if there are fewer.

    Returns:
        One or three 0-based band indices.

    Raises:
        ImageError: If `bands` includes a band that the image lacks.
    """
    if bands is None:
        indices = [index for index in range(min(band_count, 4)) if index != alpha_index]
        return indices[:3] if len(indices) >= 3 else indices[:1]
    if max(bands) > band_count:
        raise ImageError(
            f"bands = {format_bands(bands)}, but the image has {band_count} band{'s' * (band_count != 1)}; "
            "select other bands with --bands"
        )
    return [band - 1 for band in bands]


def select_bands(samples: NDArray[Any], has_alpha: bool, bands: Bands | None) -> Raster:
    """Select bands of an array.

    Args:
        samples: Shape [height, width] or [height, width, bands].
        has_alpha: Whether the last band is opacity. It is treated as data if `bands` selects it.
        bands: As for `get_band_indices`.

    Returns:
        The selected bands.

    Raises:
        ImageError: If `bands` includes a band that `samples` lacks.
    """
    samples = np.atleast_3d(samples)
    alpha_index = samples.shape[2] - 1 if has_alpha else None
    indices = get_band_indices(samples.shape[2], alpha_index, bands)
    is_prefix = indices == list(range(len(indices)))
    selected = samples[..., : len(indices)] if is_prefix else samples.take(indices, axis=2)  # A slice is no copy.
    return Raster(selected, samples[..., -1] if has_alpha and alpha_index not in indices else None)


def is_opacity(band: NDArray[Any], is_georeferenced: bool) -> bool:
    """Test whether a band that is tagged as alpha holds opacity. GDAL also tags a fourth, infrared band as alpha.

    Args:
        band: The band's samples.
        is_georeferenced: Whether the image is a map or an aerial image. Its mask is then mostly opaque or fully
            transparent, while its infrared band may have a few saturated pixels.

    Returns:
        False if the band has no opaque pixel, or too few for a georeferenced image.
    """
    peak = float(np.fmax.reduce(band, axis=None))
    # Opaque is 1.0, or the largest value of some bit depth: a 16-bit band may hold 8-bit or 12-bit opacity.
    opaque_values = [1.0] * (band.dtype.kind == "f") + [2**bit_count - 1 for bit_count in (8, 10, 12, 14, 15, 16, 32)]
    if peak not in opaque_values:
        return False
    return not is_georeferenced or bool(np.count_nonzero(band == peak) >= _MIN_OPAQUE_FRACTION * np.count_nonzero(band))


def composite_on_white(image: Image.Image) -> Image.Image:
    """Convert `image` of any mode to RGB, with a white background behind its transparent pixels."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def scale_alpha(alpha: NDArray[Any], opaque_value: float | None = None) -> NDArray[np.uint8]:
    """Scale `alpha` to 8 bits, so that `opaque_value` becomes 255. The default is the maximum of `alpha`."""
    if alpha.dtype == np.uint8:
        return alpha
    opacity = np.nan_to_num(alpha.astype(np.float32), copy=False)
    opacity.clip(0, opaque_value, out=opacity)
    opacity *= 255 / (opaque_value or opacity.max() or 1)
    return opacity.round(out=opacity).astype(np.uint8)
