// A project's bank panel: building, fitting, thresholds, warnings and the download.

import { fetchJson } from "./api.js";
import { cancelBuild, describeKind, describeProgress, downloadBank } from "./banks.js";
import { $, createElement, createListRenderer, createSwatch, setText } from "./dom.js";
import { createIcon } from "./icons.js";
import { confirmAction, withErrorMessage } from "./messages.js";
import { SuggestionLoader } from "./suggestions.js";
import { getUrlParameter, setUrlParameter } from "./url.js";

const THRESHOLD_RANGE = { min: 0.01, max: 1, step: 0.01 };

/** Create the panel for `editor`. Returns its `render` function and its `commands`. */
export function createBankPanel(editor, { getProject, mutateProject, refresh }) {
  const suggestionLoader = new SuggestionLoader(editor);
  const { name } = getProject();
  const editedThresholds = new Map(); // By class: slider values that are not in the selected bank's file.
  let otherBanks = [];
  let selectedName = getUrlParameter("bank"); // "" selects none, and null the project's bank or else the default.
  let isStarting = false;

  const isBuilding = () => isStarting || getProject().bank?.status === "building";
  const listBanks = () => [getProject().bank, ...otherBanks].filter((bank) => bank?.classes.length);
  const findBank = (bankName) => listBanks().find((bank) => bank.name === bankName);
  const getSelectedBank = () =>
    selectedName === null ? (findBank(name) ?? findBank("default")) : findBank(selectedName);
  const isProjectBank = (bank) => bank?.name === name && Boolean(getProject().build);

  const loadOtherBanks = withErrorMessage(async () => {
    otherBanks = (await fetchJson("v1/banks")).banks.filter((bank) => bank.name !== name);
    editor.notify();
  });

  function selectBank(bankName) {
    selectedName = bankName;
    editedThresholds.clear();
    setUrlParameter("bank", bankName);
    editor.notify();
  }

  async function confirmBuild(fit) {
    const { bank, build } = getProject();
    const hasBank = bank?.classes.length > 0;
    if (hasBank && !build) {
      return confirmAction(
        `Replace the bank ${name}?`,
        "This project did not build it, and others may be using it.",
        "Replace",
      );
    }
    if (hasBank && bank.fitted && !fit) {
      return confirmAction(
        "Replace the fitted bank?",
        "The new bank is not fitted. To keep that accuracy, choose Fit instead.",
        "Replace",
      );
    }
    return true;
  }

  async function startBuild(fit) {
    await editor.waitUntilSaved();
    await refresh();
    const replace = getProject().bank?.classes.length > 0;
    if (!(await confirmBuild(fit))) return;
    isStarting = true;
    selectBank(name);
    try {
      await mutateProject(`build?fit=${fit}&replace=${replace}`, { method: "POST" });
    } finally {
      isStarting = false;
      editor.notify();
    }
  }

  /** Only the project's own bank is modified. For any other, the value applies to suggestions and to the download. */
  const saveThreshold = withErrorMessage(async (className, value) => {
    if (!isProjectBank(getSelectedBank())) return;
    await mutateProject("thresholds", { method: "PATCH", json: { [className]: value } });
    const isStored = getSelectedBank()?.classes.some(
      (record) => record.name === className && record.threshold === value,
    );
    if (isStored && editedThresholds.get(className) === value) editedThresholds.delete(className);
    editor.notify();
  });

  function setThreshold(className, value) {
    editedThresholds.set(className, value);
    editor.notify();
  }

  function getInitialThreshold(className) {
    const bank = getSelectedBank();
    const storedValue = bank.classes.find((record) => record.name === className).threshold;
    return isProjectBank(bank)
      ? (new Map(Object.entries(getProject().build.thresholds)).get(className) ?? storedValue)
      : storedValue;
  }

  function createThresholdRow({ name: className }) {
    const slider = createElement("input", {
      type: "range",
      ...THRESHOLD_RANGE,
      ariaLabel: `Threshold of ${className}`,
    });
    slider.oninput = () => setThreshold(className, slider.valueAsNumber);
    slider.onchange = () => saveThreshold(className, slider.valueAsNumber);
    const resetThreshold = () => {
      const value = getInitialThreshold(className);
      setThreshold(className, value);
      saveThreshold(className, value);
    };
    const resetButton = createElement("button", {
      className: "link",
      title: "Reset to the calibrated threshold",
      onclick: resetThreshold,
    });
    const label = createElement("span", { className: "name", title: className }, className);
    return createElement("li", {}, createSwatch(editor.getColor(className)), label, slider, resetButton);
  }

  function createWarningRow({ image_id: imageId, box_id: boxId, message }) {
    if (!imageId) return createElement("li", { className: "warning" }, createIcon("warning"), message);
    const image = editor.images.find(({ id }) => id === imageId);
    const showBox = async () => {
      if (editor.image?.id !== imageId) await editor.openImage(image);
      editor.update({ selectedId: boxId });
      if (editor.selectedItem) editor.viewport.zoomToBox(editor.selectedItem.box);
    };
    return createElement(
      "li",
      {},
      createElement(
        "button",
        { className: "warning", onclick: showBox },
        createIcon("warning"),
        `${image.name}: ${message}`,
      ),
    );
  }

  function isWarningCurrent({ image_id: imageId, box_id: boxId }) {
    const boxes = editor.annotations.get(imageId)?.content.boxes;
    return boxes ? boxes.some(({ id }) => id === boxId) : editor.images.some(({ id }) => id === imageId);
  }

  function describeStatus() {
    const { bank, build, examples_revision: revision } = getProject();
    if (isBuilding()) return describeProgress(bank ?? {});
    if (bank?.status === "failed") return `The build failed: ${bank.error}`;
    if (suggestionLoader.isLoading) return "Detecting…";
    if (!build || !bank) return "Draw a few boxes, then build a bank to get suggestions.";
    if (build.examples_revision !== revision) return "Your latest edits are not in the bank. Rebuild to teach them.";
    return bank.fitted
      ? "The bank is up to date."
      : "The bank is up to date. Fit it for higher accuracy; that takes minutes.";
  }

  const renderOptions = createListRenderer(
    $("bank"),
    (value) => value,
    (value) => new Option(value || "No suggestions", value),
  );
  const renderThresholds = createListRenderer(
    $("thresholds"),
    (record) => `${editor.getColor(record.name)} ${record.name}`,
    createThresholdRow,
  );
  const renderWarnings = createListRenderer($("warnings"), (warning) => JSON.stringify(warning), createWarningRow);

  function render() {
    const project = getProject();
    const bank = getSelectedBank();
    const classes = bank?.classes ?? [];
    suggestionLoader.update(bank, Object.fromEntries(editedThresholds));
    renderOptions([...listBanks().map((other) => other.name), ""]);
    $("bank").value = bank?.name ?? "";
    $("bank").hidden = !listBanks().length;
    setText($("bank-kind"), bank ? describeKind(bank) : "");
    renderThresholds(classes).forEach((row, index) => {
      const value = editedThresholds.get(classes[index].name) ?? classes[index].threshold;
      const [slider, resetButton] = row.querySelectorAll("input, button");
      slider.value = value;
      slider.disabled = isBuilding() && isProjectBank(bank);
      resetButton.disabled = slider.disabled || value === getInitialThreshold(classes[index].name);
      setText(resetButton, value.toFixed(2));
    });
    renderWarnings([
      ...editor.warnings.filter(isWarningCurrent),
      ...(project.build?.notes ?? []).map((message) => ({ message })),
    ]);
    setText($("build-status"), describeStatus());
    $("build-status").className = project.bank?.status === "failed" ? "error" : "hint";
    setText($("build"), project.build ? "Rebuild" : "Build");
    $("build-running").hidden = !isBuilding();
    $("build-idle").hidden = isBuilding();
    $("download").disabled = !bank;
    const progress = project.bank?.progress;
    if (progress?.total_count) $("build-progress").value = progress.completed_count / progress.total_count;
    else $("build-progress").removeAttribute("value");
  }

  $("bank").onfocus = loadOtherBanks;
  $("bank").onchange = ({ target }) => selectBank(target.value);
  $("fit").onclick = withErrorMessage(() => startBuild(true));
  $("cancel-build").onclick = withErrorMessage(() => cancelBuild({ name }).then(refresh));
  $("download").onclick = withErrorMessage(() => downloadBank(getSelectedBank(), Object.fromEntries(editedThresholds)));
  loadOtherBanks();

  const build = {
    group: "Correct",
    title: "Build the bank",
    keys: ["B"],
    run: () => startBuild(false),
    isEnabled: () => !isBuilding(),
  };
  return { render, commands: { build } };
}
