"""GeoJSON (RFC 7946) and GeoParquet 1.1: one feature for each detection, in map coordinates."""

import json
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from devit_model.errors import UserError
from jobs.export.destination import StagedWriter
from jobs.export.image_reader import ImageReader
from jobs.export.selection import ExportedImage, ExportSelection
from jobs.output.tables import BOX_COLUMNS
from prototypes.images.content import LargeRaster, is_tiff_name
from prototypes.images.georeference import WGS84, Georeference, parse_crs, read_georeference
from prototypes.images.limits import ImageError
from prototypes.images.polygons import Polygon, Ring, make_box_polygon
from prototypes.storage import get_file_version

if TYPE_CHECKING:
    from rasterio.crs import CRS

type Geometry = list[list[Ring]]  # Polygons, each as its closed exterior and then its closed holes.

_READER_COUNT = 8
_CHUNK_SIZE = 50_000  # Detections that are converted at once, and the size of a Parquet row group.
_DEGREE_DECIMALS = 9  # A tenth of a millimeter.
_FULL_CIRCLE = 360
_WKB_HEADER = struct.Struct("<BII")  # Little-endian marker, geometry type, number of parts.
_WKB_POLYGON = 3
_WKB_MULTIPOLYGON = 6
_BOUNDS_FIELDS = ("xmin", "ymin", "xmax", "ymax")
_PROPERTY_TYPES = {
    "image_id": pa.int64(),
    "path": pa.string(),
    "label": pa.string(),
    "score": pa.float32(),
    "source": pa.string(),
    **dict.fromkeys(BOX_COLUMNS, pa.float32()),
}


def write_geojson(selection: ExportSelection, writer: StagedWriter, file_name: str) -> None:
    """Write `selection` to `writer` as `file_name`: a feature collection in longitude and latitude."""
    with writer.reserve_path(file_name).open("wb") as file:
        file.write(b'{"type": "FeatureCollection", "features": [')
        separator = b"\n"
        for properties, geometries in _iterate_features(selection, parse_crs(WGS84)):
            for record, geometry in zip(properties.to_pylist(), geometries, strict=True):
                polygons = [[ring.round(_DEGREE_DECIMALS).tolist() for ring in rings] for rings in geometry]
                shape: dict[str, Any] = {"type": "Polygon", "coordinates": polygons[0]}
                if selection.settings.polygons:
                    shape = {"type": "MultiPolygon", "coordinates": polygons}
                file.write(separator + to_json({"type": "Feature", "properties": record, "geometry": shape}))
                separator = b",\n"
        file.write(b"\n]}\n")


def write_geoparquet(selection: ExportSelection, writer: StagedWriter, file_name: str) -> None:
    """Write `selection` to `writer` as `file_name`, with WKB geometries and their bounding boxes."""
    settings = selection.settings
    crs = parse_crs(settings.crs or WGS84)
    column = {
        "encoding": "WKB",
        "geometry_types": ["MultiPolygon" if settings.polygons else "Polygon"],
        "orientation": "counterclockwise",
        "crs": crs.to_dict(projjson=True),
        "covering": {"bbox": {name: ["bbox", name] for name in _BOUNDS_FIELDS}},
    }
    metadata = {"geo": json.dumps({"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}})}
    bounds_type = pa.struct(dict.fromkeys(_BOUNDS_FIELDS, pa.float64()))
    schema = pa.schema([*_make_property_schema(selection), ("geometry", pa.binary()), ("bbox", bounds_type)], metadata)
    with pq.ParquetWriter(writer.reserve_path(file_name), schema, compression="zstd") as parquet_writer:
        pending_tables = []
        pending_count = 0
        for properties, geometries in _iterate_features(selection, crs):
            encoded = pa.array([_encode_wkb(geometry, settings.polygons) for geometry in geometries], pa.binary())
            pending_tables.append(pa.table([*properties.columns, encoded, _compute_bounds(geometries)], schema=schema))
            pending_count += len(geometries)
            if pending_count >= _CHUNK_SIZE:
                parquet_writer.write_table(pa.concat_tables(pending_tables))
                pending_tables = []
                pending_count = 0
        if pending_tables:
            parquet_writer.write_table(pa.concat_tables(pending_tables))


def _make_property_schema(selection: ExportSelection) -> pa.Schema:
    return pa.schema(_PROPERTY_TYPES | ({"subset": pa.string()} if selection.has_split else {}))


def _iterate_features(selection: ExportSelection, crs: CRS) -> Iterator[tuple[pa.Table, list[Geometry]]]:
    """Yield the properties and the geometries in `crs` of some detections at a time."""
    schema = _make_property_schema(selection)
    with ThreadPoolExecutor(_READER_COUNT) as pool:
        for batch in selection.iterate_batches():
            georeferences = pool.map(partial(_read_georeference, selection.reader), batch.images)
            end_offset = 0
            for image, georeference in zip(batch.images, georeferences, strict=True):
                detections = batch.detections.slice(end_offset, len(image.detections))
                end_offset += len(detections)
                if georeference is None:
                    selection.discard_image(image, "no_georeference")
                    continue
                properties = detections.append_column("subset", pa.repeat(image.subset, len(detections)))
                for start in range(0, len(detections), _CHUNK_SIZE):
                    chunk = slice(start, start + _CHUNK_SIZE)
                    boxes = image.detections.boxes[chunk].tolist()
                    shapes = image.polygons[chunk] if image.polygons else [[make_box_polygon(box)] for box in boxes]
                    try:
                        geometries = _project_shapes(shapes, georeference, crs)
                    except UserError as error:
                        raise UserError(f"{image.source.file}: {error}") from error
                    yield properties[chunk].select(schema.names), geometries
    if selection.summary.skipped_counts["no_georeference"] and not selection.summary.image_count:
        raise UserError(
            f"--format {selection.settings.format} needs GeoTIFFs with a coordinate system and an affine "
            "transformation in the file itself, and the run has none"
        )


def _read_georeference(reader: ImageReader, image: ExportedImage) -> Georeference | None:
    """Read only the header if the file has the version that was labeled. Otherwise its hash is verified first."""
    source = image.source
    if not is_tiff_name(image.path):
        return None
    try:
        if not source.archive and source.file.exists() and get_file_version(source.file.get_details()) == image.version:
            return read_georeference(source.file)
        content = reader.read_image(source)
        return read_georeference(content.file if isinstance(content, LargeRaster) else content)
    except ImageError as error:
        raise ImageError(f"{source.file}: {error}") from error


def _project_shapes(shapes: Sequence[list[Polygon]], georeference: Georeference, crs: CRS) -> list[Geometry]:
    """Convert `shapes` from pixels to `crs`, with counterclockwise exteriors and clockwise holes."""
    rings = [ring for polygons in shapes for polygon in polygons for ring in polygon.rings]
    is_exterior = [not index for polygons in shapes for polygon in polygons for index in range(len(polygon.rings))]
    lengths = np.array([len(ring) for ring in rings])
    offsets = np.concatenate([[0], np.cumsum(lengths + 1)])  # Of the closed rings.
    point_indices = np.arange(offsets[-1]) - np.repeat(np.arange(len(rings)), lengths + 1)
    point_indices[offsets[1:] - 1] = point_indices[offsets[:-1]]
    points = georeference.transform_points(np.concatenate(rings), crs)[point_indices]

    relative_points = points - np.repeat(points[offsets[:-1]], lengths + 1, axis=0)
    if crs.is_geographic:  # A ring across the antimeridian continues beyond ±180°, instead of around the globe.
        turns = _FULL_CIRCLE * np.round(relative_points[:, 0] / _FULL_CIRCLE)
        points[:, 0] -= turns
        relative_points[:, 0] -= turns
    x, y = relative_points.T
    is_counterclockwise = np.add.reduceat(x[:-1] * y[1:] - x[1:] * y[:-1], offsets[:-1]) > 0
    steps = np.where(is_counterclockwise == is_exterior, 1, -1).tolist()
    projected = (
        points[start:end][::step] for (start, end), step in zip(pairwise(offsets.tolist()), steps, strict=True)
    )
    return [[[next(projected) for _ in polygon.rings] for polygon in polygons] for polygons in shapes]


def _encode_wkb(geometry: Geometry, is_multipart: bool) -> bytes:
    parts = [_WKB_HEADER.pack(1, _WKB_MULTIPOLYGON, len(geometry))] if is_multipart else []
    for rings in geometry:
        parts.append(_WKB_HEADER.pack(1, _WKB_POLYGON, len(rings)))
        for ring in rings:
            parts += [len(ring).to_bytes(4, "little"), ring.astype("<f8", copy=False).tobytes()]
    return b"".join(parts)


def _compute_bounds(geometries: Sequence[Geometry]) -> pa.StructArray:
    points = np.concatenate([rings[0] for geometry in geometries for rings in geometry])
    offsets = np.cumsum([0, *(sum(len(rings[0]) for rings in geometry) for geometry in geometries[:-1])])
    bounds = np.hstack([np.minimum.reduceat(points, offsets), np.maximum.reduceat(points, offsets)])
    return pa.StructArray.from_arrays(list(bounds.T), _BOUNDS_FIELDS)
