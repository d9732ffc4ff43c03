// Assemble the editor's view: the canvas, the toolbar, the lists and the status bar.

import { createBoxList, formatSize } from "./box-list.js";
import { attachCanvas } from "./canvas.js";
import { createClassList } from "./class-list.js";
import { createCommands } from "./commands.js";
import { $, formatCount, setText } from "./dom.js";
import { getDisplayName } from "./editor.js";
import { createImageList } from "./image-list.js";
import { bindCommands } from "./keyboard.js";
import { attachPointer } from "./pointer.js";

/**
 * Show `editor` under `title`. `mode` has what differs between a project and a review: further `commands`,
 * `getBadge` for the image list, `countBoxes` and `createClassButtons` for the class list, and its own `render`.
 */
export function showWorkspace(editor, title, mode) {
  document.title = `${title} – devit`;
  $("title").textContent = title;
  $("home").hidden = true;
  $("editor").hidden = false;
  attachCanvas($("canvas"), editor);
  attachPointer($("canvas"), editor);
  const renderers = [
    createImageList(editor, mode.getBadge),
    createClassList(editor, mode),
    createBoxList(editor),
    () => renderStatus(editor),
    mode.render,
    bindCommands({ ...createCommands(editor), ...mode.commands }),
  ];
  let isRenderQueued = false;
  editor.addEventListener("change", () => {
    if (isRenderQueued) return;
    isRenderQueued = true;
    queueMicrotask(() => {
      isRenderQueued = false;
      for (const render of renderers) render();
    });
  });
  editor.addEventListener("draw", () =>
    setText($("zoom"), editor.image ? `${Math.round(100 * editor.viewport.scale)}%` : ""),
  );
  addEventListener("beforeunload", (event) => {
    if (listUnsavedAnnotations(editor).length || mode.isBusy?.()) event.preventDefault();
  });
  $("canvas").focus({ focusVisible: false });
}

const listUnsavedAnnotations = (editor) => [...editor.annotations.values()].filter(({ isSaved }) => !isSaved);

function renderStatus(editor) {
  const { image, items } = editor;
  const unsavedAnnotations = listUnsavedAnnotations(editor);
  const saveError = unsavedAnnotations.find(({ error }) => error)?.error;
  const saveStatus = unsavedAnnotations.length ? "Saving…" : "Saved";
  setText($("save-status"), saveError ? `Not saved yet; retrying. ${saveError.message}` : saveStatus);
  $("save-status").className = saveError ? "error" : "hint";
  setText($("position"), `${editor.imageIndex + 1} / ${editor.images.length}`);
  setText($("image-name"), image ? `${image.name} · ${image.width}×${image.height}` : "");
  setText($("image-error"), editor.loadError?.message ?? "");
  setText($("selection"), editor.selectedItem ? describeItem(editor.selectedItem) : "");
  const suggestionCount = items.filter(({ isSuggestion }) => isSuggestion).length;
  const suggestionText = suggestionCount ? ` + ${formatCount(suggestionCount, "suggestion")}` : "";
  setText($("box-summary"), `${items.length - suggestionCount}${suggestionText}`);
}

function describeItem({ label, box, isSuggestion }) {
  return `${isSuggestion ? "Suggested " : ""}${getDisplayName(label)}, ${formatSize(box)} at ${box.slice(0, 2).map(Math.round).join(", ")}`;
}
