// The mapping between image pixels and the canvas's CSS pixels.

import { clamp, containsBox, getCenter, getSize } from "./geometry.js";

const MARGIN = 24; // Around a fitted image, in CSS pixels.
const MAX_SCALE = 64;
const MIN_FIT_FRACTION = 0.5; // The smallest scale, relative to that of the fitted image.
const FOCUS_FRACTION = 0.4; // Of the canvas, for a box that is zoomed to.

export class Viewport {
  scale = 1; // CSS pixels per image pixel.
  #offset = [0, 0]; // The position of the image's origin.
  #size = [1, 1];
  #imageSize = [1, 1];
  #isFitted = true;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** The canvas, in its own coordinates. */
  get bounds() {
    return [0, 0, ...this.#size];
  }

  /** Convert a point or a box from image to canvas coordinates. */
  toScreen(coordinates) {
    return coordinates.map((value, index) => value * this.scale + this.#offset[index % 2]);
  }

  /** Convert a point or a box from canvas to image coordinates. */
  toImage(coordinates) {
    return coordinates.map((value, index) => (value - this.#offset[index % 2]) / this.scale);
  }

  setSize(width, height) {
    this.#size = [width, height];
    if (this.#isFitted) this.fitImage();
    else this.panBy([0, 0]);
  }

  setImage({ width, height }) {
    this.#imageSize = [width, height];
    this.fitImage();
  }

  fitImage() {
    this.#alignPoints(getCenter([0, 0, ...this.#imageSize]), getCenter(this.bounds), this.#getFitScale());
    this.#isFitted = true;
  }

  /** Multiply the scale by `factor`, and keep the canvas point `anchor` on the same image pixel. */
  zoomBy(factor, anchor = getCenter(this.bounds)) {
    this.#alignPoints(this.toImage(anchor), anchor, this.scale * factor);
  }

  zoomToBox(box) {
    const scales = getSize(box).map((side, axis) => (FOCUS_FRACTION * this.#size[axis]) / side);
    this.#alignPoints(getCenter(box), getCenter(this.bounds), Math.max(Math.min(...scales), this.#getFitScale()));
  }

  /** Center `box`, unless all of it is visible. */
  revealBox(box) {
    if (!containsBox(this.bounds, this.toScreen(box)))
      this.#alignPoints(getCenter(box), getCenter(this.bounds), this.scale);
  }

  /** Move the image by an offset in CSS pixels. */
  panBy([x, y]) {
    this.#alignPoints([0, 0], [this.#offset[0] + x, this.#offset[1] + y], this.scale);
  }

  #getFitScale() {
    return Math.min(
      MAX_SCALE,
      ...this.#size.map((side, axis) => Math.max(side - 2 * MARGIN, 1) / this.#imageSize[axis]),
    );
  }

  /** Show `imagePoint` at `screenPoint`, as far as that leaves part of the image visible. */
  #alignPoints(imagePoint, screenPoint, scale) {
    this.scale = clamp(scale, Math.min(1, MIN_FIT_FRACTION * this.#getFitScale()), MAX_SCALE);
    this.#offset = screenPoint.map((value, axis) => {
      const minimum = MARGIN - this.#imageSize[axis] * this.scale;
      return clamp(value - imagePoint[axis] * this.scale, minimum, this.#size[axis] - MARGIN);
    });
    this.#isFitted = false;
    this.#onChange();
  }
}
