// The editor's state, and the operations on it. The canvas and the panels only display it.

import { Annotation, createBoxId } from "./annotation.js";
import { computeIntersectionArea, computeIou, getArea, normalizeBox } from "./geometry.js";
import { TiledImage } from "./tiles.js";
import { setUrlParameter } from "./url.js";
import { Viewport } from "./viewport.js";

export const NEGATIVE = "_negative";
const NEGATIVE_COLOR = "#cbd5e1";
const CLASS_COLORS = [
  "#22d3ee",
  "#fb7ac0",
  "#a3e635",
  "#fb923c",
  "#b69cff",
  "#fde047",
  "#34d399",
  "#ff8080",
  "#6cb2ff",
  "#e0b48c",
];
const PREFETCH_OFFSETS = [1, 2, -1];
// A suggestion is hidden if a box overlaps it this much. The lower value applies within a class, to a corrected box.
const COVERED_IOU = 0.5;
const SAME_CLASS_COVERED_IOU = 0.3;
const DUPLICATE_FRACTION = 0.5; // Of the smaller of two boxes.

export const getDisplayName = (label) => (label === NEGATIVE ? "Not an object" : label);

/** Edit the boxes of `annotation`. A negative on an object would contradict it, so it is removed. */
function setBoxes(annotation, boxes, group) {
  const objects = boxes.filter(({ label }) => label !== NEGATIVE);
  const isConsistent = ({ label, box }) =>
    label !== NEGATIVE || objects.every((object) => computeIou(box, object.box) < COVERED_IOU);
  annotation.edit({ boxes: boxes.filter(isConsistent) }, group);
}

/** Events: "change" for any state, "draw" for what only the canvas shows, "open" for a new image, and "save". */
export class Editor extends EventTarget {
  images = [];
  classes = [];
  image = null;
  annotation = null; // Of `image`, once it has loaded.
  pixels = null;
  loadError = null;
  warnings = [];
  activeLabel = null; // The class of new boxes.
  selectedId = null;
  hoveredId = null;
  hiddenLabels = new Set();
  areBoxesHidden = false;
  tool = "draw";
  draft = null; // The item that is being dragged, in its current position.
  cursor = null; // The position of the crosshair, on the canvas.
  viewport = new Viewport(() => this.notify("draw"));
  annotations = new Map(); // By image id. They are kept, so that undo works after returning to an image.
  promptForClass = async () => ""; // Called for a new box if there is no class.
  #url;
  #suggestions = [];
  #loadTasks = new Map(); // By image id, for `image` and its neighbors.
  #items = null;

  /** `url` is the prefix of the `images/` routes. */
  constructor(url) {
    super();
    this.#url = url;
  }

  /** The visible boxes, followed by the suggestions that no box covers. */
  get items() {
    return (this.#items ??= this.#listItems());
  }

  get selectedItem() {
    return this.items.find(({ id }) => id === this.selectedId);
  }

  get imageIndex() {
    return this.images.findIndex(({ id }) => id === this.image?.id);
  }

  notify(type = "change") {
    if (type === "change") this.#items = null;
    this.dispatchEvent(new Event(type));
  }

  /** Assign the fields of `state`, and update the display. */
  update(state) {
    Object.assign(this, state);
    this.notify();
  }

  getImageUrl(image) {
    return `${this.#url}/images/${image.id}`;
  }

  getColor(label) {
    if (label === NEGATIVE) return NEGATIVE_COLOR;
    const index = this.classes.indexOf(label);
    // A class that only the suggesting bank has gets one of the colors that the project's classes leave.
    const foreignIndex = () => this.classes.length + [...label].reduce((sum, letter) => sum + letter.codePointAt(0), 0);
    return CLASS_COLORS[(index < 0 ? foreignIndex() : index) % CLASS_COLORS.length];
  }

  getWarning({ id }) {
    return this.warnings.find((warning) => warning.box_id === id && warning.image_id === this.image.id)?.message;
  }

  /** Show the server's `images` and `classes`, and reload the annotations that have changed there. */
  async setCollection({ images, classes }, preferredImageId) {
    const oldIndex = this.imageIndex;
    const isLabelValid = classes.includes(this.activeLabel) || this.activeLabel === NEGATIVE;
    this.update({ images, classes, activeLabel: isLabelValid ? this.activeLabel : (classes[0] ?? null) });
    const revisions = new Map(images.map(({ id, revision }) => [id, revision]));
    const reloadTasks = [];
    for (const [id, annotation] of this.annotations) {
      if (!revisions.has(id)) {
        this.annotations.delete(id);
        this.#loadTasks.delete(id);
      } else if (revisions.get(id) !== annotation.revision) {
        reloadTasks.push(annotation.reload());
      }
    }
    if (this.imageIndex < 0 && (this.image || images.length)) {
      const fallback = images[Math.min(Math.max(oldIndex, 0), images.length - 1)] ?? null;
      this.openImage(images.find(({ id }) => id === preferredImageId) ?? fallback);
    }
    await Promise.all(reloadTasks);
  }

  /** Show `image`, or nothing if it is null, and prefetch its neighbors. */
  async openImage(image) {
    this.pixels?.releaseTiles();
    this.#suggestions = [];
    this.update({
      image,
      annotation: null,
      pixels: null,
      loadError: null,
      selectedId: null,
      hoveredId: null,
      draft: null,
    });
    this.notify("open");
    if (!image) return;
    const state = await this.#loadImage(image).catch((loadError) => ({ loadError }));
    if (this.image !== image) return;
    this.viewport.setImage(image);
    this.update(state);
    setUrlParameter("image", image.id);
    const neighbors = PREFETCH_OFFSETS.map((offset) => this.images[this.imageIndex + offset]).filter(Boolean);
    for (const id of this.#loadTasks.keys()) {
      if (![image, ...neighbors].some((other) => other.id === id)) this.#loadTasks.delete(id);
    }
    for (const neighbor of neighbors) {
      if (this.image === image) await this.#loadImage(neighbor).catch(() => {}); // Opening it reports the error.
    }
  }

  setSuggestions(suggestions) {
    this.#suggestions = suggestions.map((suggestion) => ({
      ...suggestion,
      id: `?${suggestion.id}`,
      isSuggestion: true,
    }));
    this.notify();
  }

  /** Select the item `offset` positions from the selected one, and bring it into view. */
  selectAdjacentItem(offset) {
    const index = this.items.indexOf(this.selectedItem);
    this.revealItem(this.items.at(index < 0 ? Math.min(offset, 0) : (index + offset) % this.items.length));
  }

  revealItem(item) {
    this.update({ selectedId: item?.id ?? null });
    if (item) this.viewport.revealBox(item.box);
  }

  /** Make `label` the class of new boxes, and of the selected one. */
  chooseLabel(label) {
    const item = this.selectedItem;
    this.hiddenLabels.delete(label);
    this.update({ activeLabel: label });
    if (item && (item.label !== label || item.isSuggestion)) this.changeItem(item, { label });
  }

  /** Add a box of the active class, and resolve to its id. */
  async addBox(box) {
    const { annotation, image } = this;
    const label = this.activeLabel ?? (await this.promptForClass());
    if (!label) return null;
    const id = createBoxId();
    this.hiddenLabels.delete(label);
    this.areBoxesHidden = false;
    setBoxes(annotation, [...annotation.content.boxes, { id, label, box: normalizeBox(box, image) }]);
    return id;
  }

  /** Change the `label` or `box` of `item`, which accepts it if it is a suggestion. `group` joins undo steps. */
  changeItem(item, { label = item.label, box = item.box }, group) {
    const { boxes } = this.annotation.content;
    const newBox = { id: item.isSuggestion ? createBoxId() : item.id, label, box: normalizeBox(box, this.image) };
    const exists = boxes.some(({ id }) => id === item.id);
    this.selectedId = newBox.id;
    setBoxes(
      this.annotation,
      exists ? boxes.map((old) => (old.id === item.id ? newBox : old)) : [...boxes, newBox],
      group,
    );
  }

  /** Store `suggestions` as boxes of `label`, or of their own class, and select the next suggestion. */
  resolveSuggestions(suggestions, label) {
    const laterItems = this.items.slice(this.items.indexOf(suggestions.at(-1)) + 1);
    const newBoxes = suggestions.map((item) => ({
      id: createBoxId(),
      label: label ?? item.label,
      box: normalizeBox(item.box, this.image),
    }));
    setBoxes(this.annotation, [...this.annotation.content.boxes, ...newBoxes]);
    const remaining = this.items.filter(({ isSuggestion }) => isSuggestion);
    this.revealItem(remaining.find((item) => laterItems.includes(item)) ?? remaining[0]);
  }

  rejectItem(item) {
    if (item.isSuggestion) this.resolveSuggestions([item], NEGATIVE);
    else this.changeItem(item, { label: NEGATIVE });
  }

  /** Delete a box. A detection is rejected instead, so that the next bank learns from it, unless it is a duplicate. */
  deleteItem(item) {
    const otherBoxes = this.annotation.content.boxes.filter(({ id }) => id !== item.id);
    const isDuplicate = otherBoxes.some(
      ({ box }) =>
        computeIntersectionArea(box, item.box) >= DUPLICATE_FRACTION * Math.min(getArea(box), getArea(item.box)),
    );
    if (item.isSuggestion || (item.score !== undefined && !isDuplicate)) return this.rejectItem(item);
    this.selectedId = null;
    setBoxes(this.annotation, otherBoxes);
  }

  async waitUntilSaved() {
    await Promise.all(this.annotations.values().map((annotation) => annotation.waitUntilSaved()));
  }

  #listItems() {
    if (!this.annotation) return [];
    const { boxes } = this.annotation.content;
    const isUncovered = ({ label, box }) =>
      boxes.every(
        (other) => computeIou(box, other.box) < (other.label === label ? SAME_CLASS_COVERED_IOU : COVERED_IOU),
      );
    return [...boxes, ...this.#suggestions.filter(isUncovered)].filter(({ label }) => !this.hiddenLabels.has(label));
  }

  #loadImage(image) {
    if (!this.#loadTasks.has(image.id)) {
      const tasks = [this.#loadAnnotation(image), TiledImage.load(this.getImageUrl(image), image)];
      const task = Promise.all(tasks).then(([annotation, pixels]) => ({ annotation, pixels }));
      task.catch(() => this.#loadTasks.delete(image.id));
      this.#loadTasks.set(image.id, task);
    }
    return this.#loadTasks.get(image.id);
  }

  async #loadAnnotation(image) {
    if (!this.annotations.has(image.id)) {
      const annotation = await Annotation.load(`${this.getImageUrl(image)}/annotation`, image.name, () => {
        this.notify();
        if (annotation.isSaved) this.notify("save");
      });
      if (!this.annotations.has(image.id)) this.annotations.set(image.id, annotation);
    }
    return this.annotations.get(image.id);
  }
}
