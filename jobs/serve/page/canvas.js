// Draw the image, the boxes and their labels on the canvas, at most once a frame.

import { getDisplayName, NEGATIVE } from "./editor.js";
import { expandBox, getCenter, getSize, intersects } from "./geometry.js";
import { LABEL_HEIGHT, placeLabels } from "./labels.js";

const OUTLINE_COLOR = "#0b1020";
const WARNING_COLOR = "#fbbf24";
const LABEL_FONT = "600 11px system-ui, sans-serif";
const LABEL_PADDING = 5;
const MAX_LABEL_LENGTH = 48;
const MAX_LABELED_BOXES = 100; // With more in view, only boxes that are selected, hovered or have a warning get a label.
const HANDLE_SIZE = 7;
const SMALL_BOX_SIDE = 28; // In CSS pixels. A smaller box gets a thin outline, and its handles move outward.
const PIXELATED_SCALE = 6;
const SUGGESTION_DASHES = [7, 5];
const NEGATIVE_DASHES = [2, 3];

/** Keep `canvas` up to date with `editor`. */
export function attachCanvas(canvas, editor) {
  const context = canvas.getContext("2d");
  let isFrameRequested = false;

  function drawFrame() {
    isFrameRequested = false;
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
    canvas.ariaBusy = Boolean(editor.image && !editor.pixels && !editor.loadError);
    if (!editor.pixels) return;
    context.imageSmoothingEnabled = editor.viewport.scale < PIXELATED_SCALE;
    editor.pixels.draw(context, editor.viewport, requestFrame);
    if (editor.cursor) drawCrosshair(context, editor.cursor, editor.viewport.bounds);
    drawItems(context, editor);
  }

  function requestFrame() {
    if (!isFrameRequested) requestAnimationFrame(drawFrame);
    isFrameRequested = true;
  }

  editor.addEventListener("change", requestFrame);
  editor.addEventListener("draw", requestFrame);
  new ResizeObserver(([{ contentRect }]) => {
    canvas.width = Math.round(contentRect.width * devicePixelRatio);
    canvas.height = Math.round(contentRect.height * devicePixelRatio);
    editor.viewport.setSize(contentRect.width, contentRect.height);
    drawFrame(); // Resizing has cleared the canvas.
  }).observe(canvas);
}

function drawItems(context, editor) {
  const { viewport, draft } = editor;
  const items = editor.areBoxesHidden ? [] : editor.items.filter(({ id }) => id !== draft?.id);
  const shapes = (draft ? [...items, draft] : items)
    .map((item) => ({ item, box: viewport.toScreen(item.box) }))
    .filter(({ box }) => intersects(box, viewport.bounds))
    .map(({ item, box }) => ({
      item,
      box: box.map(Math.round),
      color: editor.getColor(item.label ?? NEGATIVE),
      warning: editor.getWarning(item),
      isActive: item === draft || item.id === editor.selectedId || item.id === editor.hoveredId,
    }));
  for (const shape of shapes) drawBox(context, shape);
  const selectedShape = shapes.find(({ item }) => item.id === editor.selectedId);
  drawLabels(context, shapes, viewport.bounds);
  if (selectedShape) drawHandles(context, selectedShape);
}

const isSmall = (box) => Math.min(...getSize(box)) < SMALL_BOX_SIDE;

function strokeBox(context, box, color, lineWidth) {
  context.strokeStyle = color;
  context.lineWidth = lineWidth;
  context.strokeRect(box[0], box[1], ...getSize(box));
}

/** The outline lies outside the box, so that it covers none of the object's pixels. */
function drawBox(context, { item, box, color, warning, isActive }) {
  const lineWidth = isSmall(box) ? 1 : 2;
  if (isActive) {
    context.fillStyle = `${color}2a`;
    context.fillRect(box[0], box[1], ...getSize(box));
  }
  if (warning) strokeBox(context, expandBox(box, lineWidth + 4), WARNING_COLOR, 2);
  context.setLineDash(item.isSuggestion ? SUGGESTION_DASHES : item.label === NEGATIVE ? NEGATIVE_DASHES : []);
  const outline = expandBox(box, lineWidth / 2 + 1);
  strokeBox(context, outline, `${OUTLINE_COLOR}80`, lineWidth + 2);
  strokeBox(context, outline, color, lineWidth);
  context.setLineDash([]);
}

function drawHandles(context, { box }) {
  const [x0, y0, x1, y1] = expandBox(box, isSmall(box) ? HANDLE_SIZE / 2 + 1 : 2);
  const [centerX, centerY] = getCenter(box);
  const corners = [
    [x0, y0],
    [x1, y0],
    [x0, y1],
    [x1, y1],
  ];
  const midpoints = isSmall(box)
    ? []
    : [
        [centerX, y0],
        [centerX, y1],
        [x0, centerY],
        [x1, centerY],
      ];
  context.fillStyle = "#fff";
  for (const point of [...corners, ...midpoints]) {
    const handle = expandBox([...point, ...point], HANDLE_SIZE / 2);
    context.fillRect(handle[0], handle[1], HANDLE_SIZE, HANDLE_SIZE);
    strokeBox(context, handle, OUTLINE_COLOR, 1);
  }
}

function drawLabels(context, shapes, bounds) {
  context.font = LABEL_FONT;
  context.textBaseline = "middle";
  const getPriority = ({ isActive, warning }) => 2 * isActive + Boolean(warning);
  const labels = shapes
    .filter((shape) => shape.item.label && (shapes.length <= MAX_LABELED_BOXES || getPriority(shape)))
    .sort((a, b) => getPriority(b) - getPriority(a))
    .map((shape) => {
      const text = formatLabel(shape);
      const width = Math.ceil(context.measureText(text).width) + 2 * LABEL_PADDING;
      return { ...shape, text, width, box: expandBox(shape.box, 3) };
    });
  const rectangles = placeLabels(
    labels,
    shapes.map(({ box }) => box),
    bounds,
  );
  labels.forEach(({ item, text, width, color, warning }, index) => {
    if (!rectangles[index]) return;
    const [x, y] = rectangles[index];
    context.fillStyle = warning ? WARNING_COLOR : item.isSuggestion ? `${OUTLINE_COLOR}dd` : color;
    context.beginPath();
    context.roundRect(x, y, width, LABEL_HEIGHT, 2);
    context.fill();
    context.fillStyle = item.isSuggestion ? color : OUTLINE_COLOR;
    context.fillText(text, x + LABEL_PADDING, y + LABEL_HEIGHT / 2 + 0.5);
  });
}

function formatLabel({ item: { label, score }, warning }) {
  const text = `${getDisplayName(label)}${score === undefined ? "" : ` ${score.toFixed(2)}`}${warning ? `: ${warning}` : ""}`;
  return text.length > MAX_LABEL_LENGTH ? `${text.slice(0, MAX_LABEL_LENGTH)}…` : text;
}

function drawCrosshair(context, [x, y], [, , width, height]) {
  for (const [color, offset] of [
    ["#0005", 1],
    ["#fff9", 0],
  ]) {
    context.fillStyle = color;
    context.fillRect(Math.floor(x) + offset, 0, 1, height);
    context.fillRect(0, Math.floor(y) + offset, width, 1);
  }
}
