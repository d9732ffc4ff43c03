// The editor on a project: uploads, classes, and following the changes that others make.

import { callApi, createApiError, downloadFile, fetchJson, pollService, UNPROCESSABLE } from "./api.js";
import { createBankPanel } from "./bank-panel.js";
import { $, createIconButton, formatCount, setText } from "./dom.js";
import { Editor, NEGATIVE } from "./editor.js";
import { listenForFiles } from "./files.js";
import { confirmAction, promptForText, showMessage, withErrorMessage } from "./messages.js";
import { getUrlParameter } from "./url.js";
import { showWorkspace } from "./workspace.js";

const POLL_MILLISECONDS = 3000;
const BUILD_POLL_MILLISECONDS = 500;
const MAX_LISTED_FAILURES = 3;

/** Open the project `name`, and upload `initialFiles` to it. */
export async function showProject(name, initialFiles = []) {
  const url = `v1/projects/${encodeURIComponent(name)}`;
  const editor = new Editor(url);
  const uploadQueue = [];
  let project = await fetchJson(url);
  let refreshCount = 0;
  let appliedRefreshNumber = 0;
  let mutationCount = 0;

  async function refresh() {
    const refreshNumber = ++refreshCount;
    const response = await fetchJson(url);
    if (refreshNumber < appliedRefreshNumber || mutationCount) return;
    appliedRefreshNumber = refreshNumber;
    project = response;
    editor.warnings = project.build?.warnings ?? [];
    await editor.setCollection(project);
  }

  /** Call a route below the project's. Responses of polls that it overlaps are outdated, and are ignored. */
  async function mutateProject(path, options) {
    mutationCount++;
    try {
      return await callApi(`${url}/${path}`, options);
    } finally {
      mutationCount--;
      appliedRefreshNumber = refreshCount + 1;
      await refresh();
    }
  }

  /** The class is active at once, so that a box drawn before the response gets it. */
  function addClass(text) {
    const typedName = text.split(/\s+/).join(" ").normalize();
    const label = editor.classes.find((other) => other.toLowerCase() === typedName.toLowerCase()) ?? typedName;
    editor.update({ classes: [...new Set([...editor.classes, label])], activeLabel: label, selectedId: null });
    withErrorMessage(mutateProject)("classes", { method: "POST", json: { name: label } });
    return label;
  }

  async function renameClass(label) {
    const newName = await promptForText("Class name", "The class is renamed in all images.", { value: label });
    if (!newName || newName === label) return;
    await editor.waitUntilSaved();
    const wasActive = editor.activeLabel === label;
    await mutateProject("classes", { method: "PATCH", json: { name: label, new_name: newName } });
    if (wasActive && editor.classes.includes(newName)) editor.update({ activeLabel: newName });
  }

  async function deleteClass(label) {
    await editor.waitUntilSaved();
    await refresh();
    const explanation = `This deletes ${formatCount(countBoxes(label), "box", "boxes")}, in all images. It cannot be undone.`;
    if (countBoxes(label) && !(await confirmAction(`Delete the class ${label}?`, explanation, "Delete"))) return;
    await mutateProject(`classes?${new URLSearchParams({ class_name: label })}`, { method: "DELETE" });
  }

  async function deleteImage() {
    const { image, annotation } = editor;
    await editor.waitUntilSaved();
    const revision = annotation?.revision ?? editor.images[editor.imageIndex].revision;
    if (
      !(await confirmAction(`Delete ${image.name}?`, "The image and its boxes are deleted from the project.", "Delete"))
    )
      return;
    await mutateProject(`images/${image.id}?revision=${revision}`, { method: "DELETE" });
  }

  async function uploadFile(file) {
    if (file.size > project.max_image_bytes) {
      throw createApiError(`larger than the limit of ${project.max_image_bytes / 2 ** 20} MB`, UNPROCESSABLE);
    }
    const response = await callApi(`${url}/images?${new URLSearchParams({ file_name: file.name })}`, {
      method: "POST",
      body: file,
    });
    const { id } = await response.json();
    await refresh();
    return id;
  }

  async function uploadFiles(files) {
    const isUploading = uploadQueue.length > 0;
    uploadQueue.push(...files);
    if (isUploading) return;
    const initialImage = editor.image;
    const failures = [];
    for (const [index, file] of uploadQueue.entries()) {
      setText($("upload-status"), `Uploading ${index + 1} of ${uploadQueue.length}…`);
      const id = await uploadFile(file).catch((error) => void failures.push(`${file.name}: ${error.message}`));
      const image = editor.images.find((other) => other.id === id);
      if (image && index === 0 && editor.image === initialImage && !editor.draft) editor.openImage(image);
    }
    uploadQueue.length = 0;
    setText($("upload-status"), "");
    if (!failures.length) return;
    const details = failures.slice(0, MAX_LISTED_FAILURES).join("; ");
    showMessage(`Could not add ${formatCount(failures.length, "file")}. ${details}`, { isError: true });
  }

  function countBoxes(label) {
    return Object.hasOwn(project.box_counts, label) ? project.box_counts[label] : 0;
  }

  const bankPanel = createBankPanel(editor, { getProject: () => project, mutateProject, refresh });
  showWorkspace(editor, name, {
    commands: bankPanel.commands,
    countBoxes,
    isBusy: () => uploadQueue.length > 0,
    getBadge({ id, box_count: storedCount }) {
      const count = editor.annotations.get(id)?.content.boxes.length ?? storedCount;
      return { text: count ? `${count}` : "", description: formatCount(count, "box", "boxes") };
    },
    createClassButtons: (label) => [
      createIconButton(
        "pencil",
        `Rename ${label}`,
        withErrorMessage(() => renameClass(label)),
      ),
      createIconButton(
        "trash",
        `Delete ${label}`,
        withErrorMessage(() => deleteClass(label)),
      ),
    ],
    render() {
      $("empty").hidden = editor.images.length > 0;
      $("complete").checked = editor.annotation?.content.complete ?? false;
      $("complete").disabled = !editor.annotation;
      $("delete-image").disabled = !editor.image;
      bankPanel.render();
    },
  });

  editor.promptForClass = async () => {
    const text = await promptForText("Class name", "What is in this box?");
    return text && addClass(text);
  };
  // Leaving the field also adds the class, so that one can type a name and draw at once.
  $("new-class").onblur = ({ target }) => {
    const text = target.value.trim();
    if (!document.hasFocus()) return;
    target.value = "";
    if (text && text !== NEGATIVE) addClass(text);
  };
  $("new-class").onkeydown = (event) => {
    if (event.key === "Escape") event.target.value = "";
    if (["Enter", "Escape"].includes(event.key) && !event.isComposing) $("canvas").focus();
    event.stopPropagation();
  };
  $("complete").onchange = ({ target }) => editor.annotation.edit({ complete: target.checked });
  $("delete-image").onclick = withErrorMessage(deleteImage);
  $("export").onclick = withErrorMessage(async () => {
    await editor.waitUntilSaved();
    await downloadFile(`${url}/export`, `${name}.zip`);
  });
  for (const id of ["add-images", "choose-files"]) $(id).onclick = () => $("files").click();
  $("files").onchange = ({ target }) => {
    uploadFiles([...target.files]);
    target.value = "";
  };
  listenForFiles(uploadFiles);
  editor.addEventListener("save", () => refresh().catch(() => {})); // The next poll tries again.

  editor.warnings = project.build?.warnings ?? [];
  await editor.setCollection(project, getUrlParameter("image"));
  pollService(refresh, () => (project.bank?.status === "building" ? BUILD_POLL_MILLISECONDS : POLL_MILLISECONDS));
  await uploadFiles(initialFiles);
}
