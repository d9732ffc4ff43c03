// Messages to the user: notifications and modal dialogs.

import { $, createElement, createIconButton } from "./dom.js";

const NOTICE_MILLISECONDS = 5000;
const MAX_MESSAGES = 4;
let dialogCount = 0;

/** Show `text` as a notification. An error stays until it is dismissed. */
export function showMessage(text, { isError = false } = {}) {
  const closeButton = createIconButton("cross", "Dismiss", () => message.remove());
  const message = createElement(
    "div",
    { className: isError ? "failure" : "" },
    createElement("p", {}, text),
    closeButton,
  );
  const others = [...$("messages").children].filter((other) => other.textContent !== text);
  $("messages").replaceChildren(...others.slice(1 - MAX_MESSAGES), message);
  if (!isError) setTimeout(() => message.remove(), NOTICE_MILLISECONDS);
}

/** Wrap `action`, so that an exception is shown to the user. */
export function withErrorMessage(action) {
  return async (...values) => {
    try {
      return await action(...values);
    } catch (error) {
      showMessage(error.message, { isError: true });
      if (error.status === undefined) reportError(error); // It is a bug, not a response of the service.
    }
  };
}

/** Show a modal dialog with `content`, and resolve to the one of `choices` that was pressed, or to "" for Escape. */
export async function showDialog(title, content, choices) {
  const heading = createElement("h2", { id: `dialog-heading-${++dialogCount}` }, title);
  const buttons = choices.map((value, index) =>
    createElement("button", { value, className: index ? "" : "primary", formNoValidate: index > 0 }, value),
  );
  const form = createElement(
    "form",
    { method: "dialog" },
    heading,
    ...content,
    createElement("div", { className: "row" }, ...buttons),
  );
  const dialog = document.body.appendChild(createElement("dialog", {}, form));
  dialog.setAttribute("aria-labelledby", heading.id);
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  dialog.remove();
  return dialog.returnValue;
}

/** Ask the question `title`, with an `explanation`, and resolve to whether the button `action` was pressed. */
export async function confirmAction(title, explanation, action) {
  return (await showDialog(title, [createElement("p", {}, explanation)], [action, "Cancel"])) === action;
}

/** Ask for the value `title` in an input with `properties`. Resolves to the trimmed text, or to "" if cancelled. */
export async function promptForText(title, explanation, properties = {}) {
  const input = createElement("input", {
    type: "text",
    required: true,
    ariaLabel: title,
    autocomplete: "off",
    ...properties,
  });
  const choice = showDialog(title, [createElement("p", {}, explanation), input], ["OK", "Cancel"]);
  input.select();
  return (await choice) === "OK" ? input.value.trim() : "";
}
