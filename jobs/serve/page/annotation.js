// One image's boxes, with undo and redo. Each change is saved at once, and never over someone else's.

import { CONFLICT, createApiError, fetchJson, NOT_FOUND, sleep, UNPROCESSABLE } from "./api.js";
import { createElement, formatCount } from "./dom.js";
import { showDialog, showMessage } from "./messages.js";

const MAX_UNDO_STEPS = 200;
const RETRY_MILLISECONDS = 2000;
const GROUP_MILLISECONDS = 1000;
const KEEP_BOTH = "Keep both";
const DISCARD_MINE = "Discard mine";

/** Create an id for a box. `crypto.randomUUID` is unavailable over plain HTTP. */
export const createBoxId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

// Boxes are compared by value: a run's corrections store no ids, and store float32.
const getBoxKey = ({ label, box }) => JSON.stringify([label, box.map((value) => Math.round(Math.fround(value) * 100))]);

function subtractBoxes(boxes, otherBoxes) {
  const otherKeys = new Set(otherBoxes.map(getBoxKey));
  return boxes.filter((box) => !otherKeys.has(getBoxKey(box)));
}

const countChanges = (a, b) =>
  Math.max(subtractBoxes(a.boxes, b.boxes).length, subtractBoxes(b.boxes, a.boxes).length) +
  (a.complete !== b.complete);

/** Apply to `theirs` the changes from `base` to `mine`. */
function mergeContents(base, mine, theirs) {
  const keptBoxes = subtractBoxes(theirs.boxes, subtractBoxes(base.boxes, mine.boxes));
  const addedBoxes = subtractBoxes(subtractBoxes(mine.boxes, base.boxes), keptBoxes);
  return {
    boxes: [...keptBoxes, ...addedBoxes.map((box) => ({ ...box, id: createBoxId() }))],
    complete: mine.complete === base.complete ? theirs.complete : mine.complete,
  };
}

export class Annotation {
  content; // {boxes, complete}, and `reviewed` in a review. It is replaced, never modified.
  revision;
  error = null; // Of the latest attempt to save.
  #savedContent;
  #undoStack = [];
  #redoStack = [];
  #lastEdit = {};
  #saveTask = null;
  #url;
  #imageName;
  #onChange;

  constructor(url, imageName, stored, onChange) {
    this.#url = url;
    this.#imageName = imageName;
    this.#onChange = onChange;
    this.#reset(stored);
  }

  /** Load the annotation at `url`. `onChange` is called after each edit, and each attempt to save. */
  static async load(url, imageName, onChange) {
    return new Annotation(url, imageName, await fetchJson(url), onChange);
  }

  get isSaved() {
    return this.content === this.#savedContent;
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  get canRedo() {
    return this.#redoStack.length > 0;
  }

  /** Replace the fields in `changes`. Edits in quick succession with the same `group` are one undo step. */
  edit(changes, group) {
    const time = performance.now();
    if (!group || group !== this.#lastEdit.group || time - this.#lastEdit.time > GROUP_MILLISECONDS) {
      this.#undoStack = [...this.#undoStack.slice(1 - MAX_UNDO_STEPS), this.content];
    }
    this.#lastEdit = { group, time };
    this.#redoStack = [];
    this.#setContent({ ...this.content, ...("reviewed" in this.content && { reviewed: true }), ...changes });
  }

  undo() {
    this.#restoreContent(this.#undoStack, this.#redoStack);
  }

  redo() {
    this.#restoreContent(this.#redoStack, this.#undoStack);
  }

  /** Resolve when no change is waiting to be saved. */
  async waitUntilSaved() {
    await this.#saveTask;
  }

  /** Load the changes that were made elsewhere, unless there are unsaved ones here. */
  async reload() {
    const { content, revision } = this;
    if (!this.isSaved) return;
    const stored = await fetchJson(this.#url);
    if (this.content !== content || this.revision !== revision || stored.revision === revision) return;
    this.#reset(stored);
    this.#onChange();
  }

  #restoreContent(source, destination) {
    if (!source.length) return;
    this.#lastEdit = {};
    destination.push(this.content);
    this.#setContent({ ...source.pop() });
  }

  #reset({ revision, ...content }) {
    this.revision = revision;
    this.content = content;
    this.#savedContent = this.content;
    this.#undoStack = [];
    this.#redoStack = [];
  }

  #setContent(content) {
    this.content = content;
    this.#saveTask ??= this.#saveChanges();
    this.#onChange();
  }

  async #saveChanges() {
    do {
      try {
        await this.#sendContent(this.content);
        this.error = null;
      } catch (error) {
        await this.#handleSaveError(error);
      }
      this.#onChange();
    } while (!this.isSaved);
    this.#saveTask = null;
  }

  async #sendContent(content) {
    try {
      const stored = await fetchJson(this.#url, { method: "PUT", json: { ...content, revision: this.revision } });
      this.revision = stored.revision;
      this.#savedContent = content;
    } catch (error) {
      if (error.status !== CONFLICT) throw error;
      const stored = await fetchJson(this.#url);
      if (stored.revision === this.revision) throw createApiError(error.message, UNPROCESSABLE); // The image itself differs.
      await this.#resolveConflict(content, stored);
    }
  }

  async #handleSaveError(error) {
    if ([NOT_FOUND, UNPROCESSABLE].includes(error.status)) {
      // The same content would be refused again. Redo restores it.
      showMessage(`The change to ${this.#imageName} was not saved: ${error.message}`, { isError: true });
      this.#redoStack = [this.content];
      this.content = this.#savedContent;
      this.error = null;
      return;
    }
    this.error = error;
    this.#onChange();
    await sleep(RETRY_MILLISECONDS);
  }

  async #resolveConflict(sentContent, stored) {
    const base = this.#savedContent;
    const changeCount = countChanges(base, stored);
    // An equal `sentContent` means that an earlier attempt succeeded, and that its response was lost.
    if (changeCount && countChanges(sentContent, stored)) {
      const explanation =
        `Another tab or person saved ${formatCount(changeCount, "change")} to ${this.#imageName} before yours. ` +
        "Their work is kept either way.";
      const choice = await showDialog(
        "This image was changed elsewhere",
        [createElement("p", {}, explanation)],
        [KEEP_BOTH, DISCARD_MINE],
      );
      const mergedContent = mergeContents(base, this.content, stored);
      this.#reset(stored);
      if (choice !== DISCARD_MINE) this.edit(mergedContent);
    } else {
      this.revision = stored.revision;
      this.#savedContent = stored;
    }
  }
}
