// Geometry of boxes, which are arrays [x0, y0, x1, y1], and of points, which are arrays [x, y].

export const MIN_BOX_SIDE = 1; // In image pixels.

export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
export const getSize = ([x0, y0, x1, y1]) => [x1 - x0, y1 - y0];
export const getArea = ([x0, y0, x1, y1]) => (x1 - x0) * (y1 - y0);
export const getCenter = ([x0, y0, x1, y1]) => [(x0 + x1) / 2, (y0 + y1) / 2];
export const intersects = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
export const containsBox = (a, b) => a[0] <= b[0] && a[1] <= b[1] && b[2] <= a[2] && b[3] <= a[3];
export const expandBox = ([x0, y0, x1, y1], margin) => [x0 - margin, y0 - margin, x1 + margin, y1 + margin];

export function computeIntersectionArea(a, b) {
  return intersects(a, b)
    ? getArea([Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])])
    : 0;
}

export function computeIou(a, b) {
  const overlap = computeIntersectionArea(a, b);
  return overlap && overlap / (getArea(a) + getArea(b) - overlap);
}

/** Order the corners of `box`, clip it to the image, give it `MIN_BOX_SIDE`, and round it to a hundredth of a pixel. */
export function normalizeBox(box, { width, height }) {
  const [[x0, x1], [y0, y1]] = [width, height].map((limit, axis) => {
    const start = clamp(Math.min(box[axis], box[axis + 2]), 0, limit - MIN_BOX_SIDE);
    return [start, clamp(Math.max(box[axis], box[axis + 2]), start + MIN_BOX_SIDE, limit)];
  });
  return [x0, y0, x1, y1].map((value) => Math.round(value * 100) / 100);
}

/** Move `box` by an offset, but no further than the image's edges. */
export function moveBox([x0, y0, x1, y1], [offsetX, offsetY], { width, height }) {
  const x = clamp(offsetX, -x0, width - x1);
  const y = clamp(offsetY, -y0, height - y1);
  return [x0 + x, y0 + y, x1 + x, y1 + y];
}

/** Move by `offset` those sides of `box` whose coordinate indices are in `sides`. */
export const moveSides = (box, sides, offset) =>
  box.map((value, index) => (sides.includes(index) ? value + offset[index % 2] : value));
