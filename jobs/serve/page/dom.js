// DOM construction. Text is always inserted as text nodes, never parsed as HTML.

import { createIcon } from "./icons.js";

export const $ = (id) => document.getElementById(id);

/** Create an element with DOM `properties` and `children`. A child that is false or undefined is omitted. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child !== false && child !== undefined));
  return element;
}

/** Create a button that shows only the icon `iconName`. `label` is its accessible name and its tooltip. */
export function createIconButton(iconName, label, onclick) {
  return createElement("button", { className: "icon", title: label, ariaLabel: label, onclick }, createIcon(iconName));
}

/** Create a square of `color`, with optional `text` on it. */
export function createSwatch(color, text = "") {
  const swatch = createElement("span", { className: "swatch", ariaHidden: true }, text);
  swatch.style.setProperty("--color", color);
  return swatch;
}

/** Set the text of `element` only if it differs, so that a live region does not repeat itself. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Format `count` with `noun`, or with `plural` unless it is 1. */
export const formatCount = (count, noun, plural = `${noun}s`) => `${count} ${count === 1 ? noun : plural}`;

/**
 * Create a function that shows a list of items in `parent`, and returns their elements.
 * `createRow` is called only for an item whose `getKey` is new, so other rows keep their focus and their layout.
 */
export function createListRenderer(parent, getKey, createRow) {
  let rowsByKey = new Map();
  return (items) => {
    const oldRows = rowsByKey;
    rowsByKey = new Map(items.map((item) => [getKey(item), oldRows.get(getKey(item)) ?? createRow(item)]));
    for (const [key, row] of oldRows) if (!rowsByKey.has(key)) row.remove();
    let nextRow = parent.firstElementChild;
    for (const row of rowsByKey.values()) {
      if (row === nextRow) nextRow = row.nextElementSibling;
      else parent.insertBefore(row, nextRow);
    }
    return [...rowsByKey.values()];
  };
}
