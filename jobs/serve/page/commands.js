// The editor's commands. This table defines the shortcuts, the buttons' behavior and the list of shortcuts.

import { $ } from "./dom.js";
import { NEGATIVE } from "./editor.js";
import { expandBox, getCenter, moveBox, moveSides } from "./geometry.js";

const ZOOM_STEP = 1.5;
// In CSS pixels.
const PAN_STEP = 80;
const NUDGE_STEP = 2;
const NEW_BOX_RADIUS = 40;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const listArrowKeys = (modifier) => Object.keys(DIRECTIONS).map((key) => `${modifier}+${key}`);

/**
 * Create the commands of `editor`, by name. Each has a `group`, a `title`, `keys` and `run(key)`. It may have
 * `isEnabled()`, `isPressed()`, `repeats` if holding its key repeats it, and `keyText` to abbreviate its keys.
 */
export function createCommands(editor) {
  const { viewport } = editor;
  const hasImage = () => Boolean(editor.annotation);
  const hasSelection = () => Boolean(editor.selectedItem);
  const listSuggestions = () => editor.items.filter(({ isSuggestion }) => isSuggestion);
  const getNudge = (key) => DIRECTIONS[key].map((sign) => sign * Math.max(1, Math.round(NUDGE_STEP / viewport.scale)));

  function moveSelection(key) {
    const item = editor.selectedItem;
    if (item) editor.changeItem(item, { box: moveBox(item.box, getNudge(key), editor.image) }, `move ${item.id}`);
    else viewport.panBy(DIRECTIONS[key].map((sign) => -sign * PAN_STEP));
  }

  function resizeSelection(key) {
    const item = editor.selectedItem;
    editor.changeItem(item, { box: moveSides(item.box, [2, 3], getNudge(key)) }, `resize ${item.id}`);
  }

  async function addCenteredBox() {
    const center = getCenter(viewport.bounds);
    editor.update({
      selectedId: await editor.addBox(viewport.toImage(expandBox([...center, ...center], NEW_BOX_RADIUS))),
    });
  }

  const createToolCommand = (tool, title, key) => ({
    title,
    keys: [key],
    run: () => editor.update({ tool }),
    isPressed: () => editor.tool === tool,
  });
  const createImageCommand = (offset, title, key) => ({
    title,
    keys: [key],
    repeats: true,
    run: () => editor.openImage(editor.images[editor.imageIndex + offset]),
    isEnabled: () => Boolean(editor.images[editor.imageIndex + offset]),
  });

  const groups = {
    Draw: {
      selectDrawTool: createToolCommand("draw", "Draw tool", "R"),
      selectMoveTool: createToolCommand("move", "Move and pan tool", "V"),
      addBox: { title: "New box in the center", keys: ["N"], run: addCenteredBox, isEnabled: hasImage },
      chooseClass: {
        title: "Class of the selected box, and of new ones",
        keys: [..."123456789"],
        keyText: "1–9",
        run: (key) => key <= editor.classes.length && editor.chooseLabel(editor.classes[key - 1]),
      },
      chooseNegative: { title: "Not an object", keys: ["0"], run: () => editor.chooseLabel(NEGATIVE) },
      undo: {
        title: "Undo",
        keys: ["Ctrl+Z"],
        repeats: true,
        run: () => editor.annotation.undo(),
        isEnabled: () => editor.annotation?.canUndo,
      },
      redo: {
        title: "Redo",
        keys: ["Ctrl+Shift+Z", "Ctrl+Y"],
        repeats: true,
        run: () => editor.annotation.redo(),
        isEnabled: () => editor.annotation?.canRedo,
      },
    },
    Edit: {
      selectAdjacent: {
        title: "Select the previous or next box",
        keys: ["ArrowUp", "ArrowDown"],
        repeats: true,
        run: (key) => editor.selectAdjacentItem(DIRECTIONS[key][1]),
      },
      deselect: {
        title: "Deselect, or cancel a drag",
        keys: ["Escape"],
        run: () => editor.update({ selectedId: null }),
      },
      moveBox: {
        title: "Move the box, or else pan",
        keys: listArrowKeys("Shift"),
        keyText: "Shift+arrows",
        repeats: true,
        run: moveSelection,
      },
      resizeBox: {
        title: "Resize the box",
        keys: listArrowKeys("Alt"),
        keyText: "Alt+arrows",
        repeats: true,
        run: resizeSelection,
        isEnabled: hasSelection,
      },
      deleteBox: {
        title: "Delete the box",
        keys: ["Delete", "Backspace"],
        run: () => editor.deleteItem(editor.selectedItem),
        isEnabled: hasSelection,
      },
    },
    Correct: {
      accept: {
        title: "Accept the suggestion",
        keys: ["A"],
        run: () => editor.resolveSuggestions([editor.selectedItem]),
        isEnabled: () => editor.selectedItem?.isSuggestion,
      },
      acceptAll: {
        title: "Accept all suggestions",
        keys: ["Shift+A"],
        run: () => editor.resolveSuggestions(listSuggestions()),
        isEnabled: () => listSuggestions().length > 0,
      },
      reject: {
        title: "Reject as not an object",
        keys: ["X"],
        run: () => editor.rejectItem(editor.selectedItem),
        isEnabled: () => hasSelection() && editor.selectedItem.label !== NEGATIVE,
      },
    },
    View: {
      showPreviousImage: createImageCommand(-1, "Previous image", "ArrowLeft"),
      showNextImage: createImageCommand(1, "Next image", "ArrowRight"),
      zoomIn: {
        title: "Zoom in",
        keys: ["+", "="],
        repeats: true,
        run: () => viewport.zoomBy(ZOOM_STEP),
        isEnabled: hasImage,
      },
      zoomOut: {
        title: "Zoom out",
        keys: ["-"],
        repeats: true,
        run: () => viewport.zoomBy(1 / ZOOM_STEP),
        isEnabled: hasImage,
      },
      zoomToBox: {
        title: "Zoom to the box",
        keys: ["Z"],
        run: () => viewport.zoomToBox(editor.selectedItem.box),
        isEnabled: hasSelection,
      },
      fitImage: { title: "Fit the image", keys: ["F"], run: () => viewport.fitImage(), isEnabled: hasImage },
      toggleBoxes: {
        title: "Hide the boxes",
        keys: ["H"],
        run: () => editor.update({ areBoxesHidden: !editor.areBoxesHidden, selectedId: null }),
        isPressed: () => editor.areBoxesHidden,
      },
      showShortcuts: { title: "List the shortcuts", keys: ["?"], run: () => $("shortcuts").showModal() },
    },
  };
  return Object.fromEntries(
    Object.entries(groups).flatMap(([group, commands]) =>
      Object.entries(commands).map(([name, command]) => [name, { group, ...command }]),
    ),
  );
}
