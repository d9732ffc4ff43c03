// Place labels beside their boxes, where they hide no small object and no other label.

import { containsBox, getArea, intersects } from "./geometry.js";

export const LABEL_HEIGHT = 17;
// A label may overlap a box that has at least this many times its area.
const LARGE_BOX_RATIO = 25;

/**
 * Find a rectangle for each of `labels`, which are {box, width} in order of priority.
 * `boxes` are all visible boxes, and `bounds` is the canvas. The result is undefined for a label without room.
 */
export function placeLabels(labels, boxes, bounds) {
  const placed = [];
  return labels.map(({ box: [x0, y0, x1, y1], width }) => {
    const left = Math.max(x0, bounds[0]);
    const top = y0 - LABEL_HEIGHT;
    const origins = [
      [left, top],
      [x1 - width, top],
      [left, y1],
      [x1 - width, y1],
      [x1, y0],
      [x0 - width, y0],
      [left, Math.max(y0, bounds[1])],
    ];
    const maxSmallArea = LARGE_BOX_RATIO * width * LABEL_HEIGHT;
    const isFree = (rectangle) =>
      containsBox(bounds, rectangle) &&
      !placed.some((other) => intersects(rectangle, other)) &&
      !boxes.some((box) => intersects(rectangle, box) && getArea(box) < maxSmallArea);
    const rectangle = origins.map(([x, y]) => [x, y, x + width, y + LABEL_HEIGHT]).find(isFree);
    if (rectangle) placed.push(rectangle);
    return rectangle;
  });
}
