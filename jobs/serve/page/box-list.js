// The list of the displayed image's boxes and suggestions, which is also the canvas's text alternative.

import { $, createElement, createListRenderer, createSwatch } from "./dom.js";
import { getDisplayName } from "./editor.js";
import { getSize } from "./geometry.js";
import { createIcon } from "./icons.js";

export const formatSize = (box) => getSize(box).map(Math.round).join("×");

/** Show the items of `editor`. Returns the renderer. */
export function createBoxList(editor) {
  let rowCount = 0;
  let selectedRow;

  function setHoveredId(id) {
    editor.hoveredId = id;
    editor.notify("draw");
  }

  function createRow(item) {
    const warning = editor.getWarning(item);
    const properties = {
      id: `box-${++rowCount}`,
      role: "option",
      ariaSelected: false,
      className: item.isSuggestion ? "suggestion" : "",
      onclick: () => editor.revealItem(item),
      ondblclick: () => editor.viewport.zoomToBox(item.box),
      onpointerenter: () => setHoveredId(item.id),
      onpointerleave: () => setHoveredId(null),
    };
    return createElement(
      "div",
      properties,
      createSwatch(editor.getColor(item.label)),
      createElement("span", { className: "name" }, getDisplayName(item.label)),
      item.isSuggestion && createElement("span", { className: "hint" }, "suggested"),
      createElement("span", { className: "count" }, item.score?.toFixed(2) ?? formatSize(item.box)),
      warning && createElement("span", { className: "warning" }, createIcon("warning"), warning),
    );
  }

  const getKey = (item) =>
    [item.id, item.label, item.box, item.score, editor.getColor(item.label), editor.getWarning(item)].join();
  const renderRows = createListRenderer($("boxes"), getKey, createRow);
  return () => {
    const row = renderRows(editor.items)[editor.items.indexOf(editor.selectedItem)];
    if (row === selectedRow) return;
    selectedRow?.setAttribute("aria-selected", false);
    selectedRow = row;
    row?.setAttribute("aria-selected", true);
    row?.scrollIntoView({ block: "nearest" });
    if (row) $("boxes").setAttribute("aria-activedescendant", row.id);
    else $("boxes").removeAttribute("aria-activedescendant");
  };
}
