// Bind commands to their keys and buttons, and list them in the dialog of shortcuts.

import { $, createElement } from "./dom.js";
import { withErrorMessage } from "./messages.js";

const KEY_SYMBOLS = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", Escape: "Esc" };
const POINTER_HELP = [
  { title: "Draw a box", keys: ["Drag"] },
  { title: "Select a box, then drag it or its edge", keys: ["Click"] },
  { title: "Zoom", keys: ["Wheel"] },
  { title: "Pan", keys: ["Space+drag", "Right drag"] },
].map((entry) => ({ ...entry, group: "Mouse" }));

const listKeyTexts = ({ keys, keyText }) => (keyText ? [keyText] : keys.map((key) => KEY_SYMBOLS[key] ?? key));
const isEnabled = (command) => !command.isEnabled || Boolean(command.isEnabled());

/** Name a key event as the commands do. Cmd counts as Ctrl. Shift is omitted where it only selects the character. */
function formatShortcut({ key, ctrlKey, metaKey, altKey, shiftKey }) {
  const hasShift = shiftKey && /^[a-z]/i.test(key);
  const name = key.length === 1 ? key.toUpperCase() : key;
  return [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", hasShift && "Shift", name].filter(Boolean).join("+");
}

/** Check whether the focused control needs the key itself. */
function isControlKey({ target, key }) {
  if (document.querySelector("dialog[open]") || target.matches("input[type=text], select")) return true;
  return (
    (target.matches("[type=range]") && key.startsWith("Arrow")) || (target.matches("button, a") && key === "Enter")
  );
}

/** Make `commands` available by key and by `data-command` button. Returns a function that updates the buttons. */
export function bindCommands(commands) {
  const commandsByKey = new Map(
    Object.values(commands).flatMap((command) => command.keys.map((key) => [key, command])),
  );
  const runCommand = withErrorMessage((command, key) => isEnabled(command) && command.run(key));

  document.addEventListener("keydown", (event) => {
    const command = event.key && commandsByKey.get(formatShortcut(event));
    if (!command || isControlKey(event)) return;
    event.preventDefault();
    if (command.repeats || !event.repeat) runCommand(command, event.key);
  });

  // After a mouse click, Enter and Space are meant for the image, not for the button that was clicked.
  $("editor").addEventListener("click", ({ detail, target }) => {
    if (detail && target.closest("button, [type=checkbox]")) $("canvas").focus({ focusVisible: false });
  });

  const buttons = [...document.querySelectorAll("[data-command]")].filter(({ dataset }) => dataset.command in commands);
  for (const button of buttons) {
    const command = commands[button.dataset.command];
    button.title = `${command.title} (${listKeyTexts(command)[0]})`;
    if (!button.textContent) button.ariaLabel = command.title;
    button.onclick = () => runCommand(command);
  }
  listShortcuts([...Object.values(commands), ...POINTER_HELP]);

  return () => {
    for (const button of buttons) {
      const command = commands[button.dataset.command];
      button.ariaDisabled = !isEnabled(command); // Unlike `disabled`, this keeps the keyboard's focus.
      if (command.isPressed) button.ariaPressed = command.isPressed();
    }
  };
}

function listShortcuts(commands) {
  const createEntry = (command) => {
    const keys = listKeyTexts(command).map((text) => createElement("kbd", {}, text));
    return createElement("div", {}, createElement("dt", {}, command.title), createElement("dd", {}, ...keys));
  };
  for (const [group, members] of Map.groupBy(commands, ({ group }) => group)) {
    const list = createElement("dl", {}, ...members.map(createEntry));
    $("shortcut-groups").append(createElement("section", {}, createElement("h3", {}, group), list));
  }
}
