// Mouse, pen and touch input on the canvas: draw, select, move, resize, pan and zoom.

import { containsBox, expandBox, getArea, getSize, intersects, moveBox, moveSides, normalizeBox } from "./geometry.js";
import { showMessage } from "./messages.js";

// In CSS pixels.
const HANDLE_RADIUS = 8;
const HIT_MARGIN = 3;
const MIN_DRAG_DISTANCE = 2; // A shorter movement is a click.
const WHEEL_PIXELS_PER_DOUBLING = 350;
const PINCH_PIXELS_PER_DOUBLING = 70; // A touchpad's pinch arrives as a wheel event with Ctrl.
const WHEEL_LINE_PIXELS = 30;
const RESIZE_CURSORS = {
  0: "ew",
  2: "ew",
  1: "ns",
  3: "ns",
  "0,1": "nwse",
  "2,3": "nwse",
  "2,1": "nesw",
  "0,3": "nesw",
};

const subtractPoints = (a, b) => [a[0] - b[0], a[1] - b[1]];

/** Let the pointer on `canvas` operate `editor`. */
export function attachPointer(canvas, editor) {
  const { viewport } = editor;
  let gesture = null;
  let isSpaceDown = false;

  function getPoint({ clientX, clientY }) {
    const { left, top } = canvas.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  const isNear = (box, point, margin) => containsBox(expandBox(viewport.toScreen(box), margin), [...point, ...point]);

  /** The smallest item wins, so that one inside another can be selected. */
  function findItem(point) {
    const items = editor.areBoxesHidden ? [] : editor.items.filter(({ box }) => isNear(box, point, HIT_MARGIN));
    return items.sort((a, b) => getArea(a.box) - getArea(b.box))[0];
  }

  /** List the coordinate indices of the sides of `box` at `point`. The middle third of a box is always for moving. */
  function findSides(box, point) {
    const screenBox = viewport.toScreen(box);
    return getSize(screenBox).flatMap((side, axis) => {
      const radius = Math.min(HANDLE_RADIUS, side / 3);
      if (point[axis] < screenBox[axis] + radius) return [axis];
      return point[axis] > screenBox[axis + 2] - radius ? [axis + 2] : [];
    });
  }

  /** Determine what a drag from `point` would do. */
  function planGesture(point) {
    if (isSpaceDown) return { kind: "pan", cursor: "grab" };
    const selectedItem = editor.areBoxesHidden ? undefined : editor.selectedItem;
    if (selectedItem && isNear(selectedItem.box, point, HANDLE_RADIUS)) {
      const sides = findSides(selectedItem.box, point);
      if (sides.length) return { kind: "resize", item: selectedItem, sides, cursor: `${RESIZE_CURSORS[sides]}-resize` };
      return { kind: "move", item: selectedItem, cursor: "move" };
    }
    if (editor.tool === "draw") return { kind: "draw", cursor: "crosshair" };
    const item = findItem(point);
    return item ? { kind: "move", item, cursor: "move" } : { kind: "pan", cursor: "grab" };
  }

  function computeDraggedBox({ kind, item, sides, imageStart }, point) {
    const imagePoint = viewport.toImage(point);
    const offset = subtractPoints(imagePoint, imageStart);
    if (kind === "draw") return [...imageStart, ...imagePoint];
    return kind === "move" ? moveBox(item.box, offset, editor.image) : moveSides(item.box, sides, offset);
  }

  function finishDrawing({ start, imageStart }, point, draft) {
    const { width, height } = editor.image;
    const [x0, y0, x1, y1] = [...imageStart, ...viewport.toImage(point)];
    const region = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
    editor.update({ selectedId: null }); // Otherwise, a number key meant for the next box would relabel one.
    if (!intersects(region, [0, 0, width, height])) return;
    if (subtractPoints(point, start).every((side) => Math.abs(side) >= MIN_DRAG_DISTANCE))
      return editor.addBox(draft.box);
    if (findItem(point)) editor.update({ selectedId: findItem(point).id });
    else showMessage("That box has no width or no height. Zoom in to mark a very small object.");
  }

  function cancelGesture() {
    gesture = null;
    editor.draft = null;
    editor.cursor = null;
    editor.notify("draw");
  }

  canvas.addEventListener("pointerdown", (event) => {
    canvas.focus({ focusVisible: false });
    if (!editor.annotation || gesture) return;
    const start = getPoint(event);
    const plan = event.button ? { kind: "pan" } : planGesture(start);
    gesture = { ...plan, start, previous: start, imageStart: viewport.toImage(start), pointerId: event.pointerId };
    canvas.setPointerCapture(event.pointerId);
  });

  canvas.addEventListener("pointermove", (event) => {
    if (!editor.annotation || (gesture && gesture.pointerId !== event.pointerId)) return;
    const point = getPoint(event);
    const { kind, cursor } = gesture ?? planGesture(point);
    editor.cursor = kind === "draw" ? point : null;
    canvas.style.cursor = gesture?.kind === "pan" ? "grabbing" : cursor;
    if (gesture) {
      gesture.isDrag ||= subtractPoints(point, gesture.start).some((side) => Math.abs(side) >= MIN_DRAG_DISTANCE);
      if (kind === "pan") {
        viewport.panBy(subtractPoints(point, gesture.previous));
      } else if (gesture.isDrag) {
        const box = normalizeBox(computeDraggedBox(gesture, point), editor.image);
        editor.draft = { ...(gesture.item ?? { label: editor.activeLabel }), box };
      }
      gesture.previous = point;
    } else {
      editor.hoveredId = findItem(point)?.id ?? null;
    }
    editor.notify("draw");
  });

  canvas.addEventListener("pointerup", (event) => {
    if (gesture?.pointerId !== event.pointerId) return;
    const finishedGesture = gesture;
    const { draft } = editor;
    const point = getPoint(event);
    cancelGesture();
    if (!finishedGesture.isDrag && !event.button) editor.update({ selectedId: findItem(point)?.id ?? null });
    else if (draft && finishedGesture.kind === "draw") finishDrawing(finishedGesture, point, draft);
    else if (draft) editor.changeItem(finishedGesture.item, { box: draft.box });
  });

  canvas.addEventListener("pointerleave", () => {
    editor.cursor = null;
    editor.hoveredId = null;
    editor.notify("draw");
  });

  canvas.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? WHEEL_LINE_PIXELS : 1);
      const doublings = -pixels / (event.ctrlKey ? PINCH_PIXELS_PER_DOUBLING : WHEEL_PIXELS_PER_DOUBLING);
      viewport.zoomBy(2 ** doublings, getPoint(event));
    },
    { passive: false },
  );

  canvas.addEventListener("keydown", (event) => {
    if (event.key === "Escape") cancelGesture();
    if (event.key === " ") isSpaceDown = true;
  });
  canvas.addEventListener("keyup", (event) => {
    if (event.key === " ") isSpaceDown = false;
  });
  canvas.addEventListener("blur", () => (isSpaceDown = false));
  canvas.addEventListener("pointercancel", cancelGesture);
  canvas.addEventListener("contextmenu", (event) => event.preventDefault());
  editor.addEventListener("open", cancelGesture);
}
