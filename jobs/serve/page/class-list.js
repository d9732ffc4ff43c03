// The list of classes. A row chooses its class, as its number key does.

import { $, createElement, createIconButton, createListRenderer, createSwatch, setText } from "./dom.js";
import { getDisplayName, NEGATIVE } from "./editor.js";

const NUMBER_KEY_COUNT = 9;

/** Show the classes of `editor`, with `countBoxes(label)` and `createClassButtons(label)`. Returns the renderer. */
export function createClassList(editor, { countBoxes, createClassButtons = () => [] }) {
  function getNumberKey(label) {
    const number = editor.classes.indexOf(label) + 1; // 0 for the negative.
    return number <= NUMBER_KEY_COUNT ? `${number}` : "";
  }

  function toggleVisibility(label) {
    if (!editor.hiddenLabels.delete(label)) editor.hiddenLabels.add(label);
    editor.notify();
  }

  function createRow(label) {
    const name = getDisplayName(label);
    const chooseButton = createElement(
      "button",
      {
        className: "choose",
        title: name,
        ariaKeyShortcuts: getNumberKey(label) || null,
        onclick: () => editor.chooseLabel(label),
      },
      createSwatch(editor.getColor(label), getNumberKey(label)),
      createElement("span", { className: "name" }, name),
      createElement("span", { className: "count" }),
    );
    const hideButton = createIconButton("eye-off", `Hide ${name}`, () => toggleVisibility(label));
    const otherButtons = label === NEGATIVE ? [] : createClassButtons(label);
    return createElement(
      "li",
      {},
      chooseButton,
      createElement("span", { className: "actions" }, ...otherButtons, hideButton),
    );
  }

  const renderRows = createListRenderer(
    $("classes"),
    (label) => `${editor.classes.indexOf(label)} ${label}`,
    createRow,
  );
  return () => {
    const labels = [...editor.classes, NEGATIVE];
    renderRows(labels).forEach(({ firstChild: chooseButton, lastChild: actions }, index) => {
      chooseButton.ariaPressed = labels[index] === editor.activeLabel;
      actions.lastChild.ariaPressed = editor.hiddenLabels.has(labels[index]);
      setText(chooseButton.lastChild, `${countBoxes(labels[index])}`);
    });
  };
}
