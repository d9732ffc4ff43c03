// The start page: the projects, the banks, and the form for a new project.

import { callApi, fetchJson, pollService } from "./api.js";
import { cancelBuild, describeKind, describeProgress, downloadBank } from "./banks.js";
import { $, createElement, createIconButton, createListRenderer, formatCount, setText } from "./dom.js";
import { listenForFiles } from "./files.js";
import { confirmAction, withErrorMessage } from "./messages.js";
import { showProject } from "./project.js";

const POLL_MILLISECONDS = 2000;
const MAX_LISTED_CLASSES = 6;

export async function showHome() {
  const controller = new AbortController();
  const renderProjects = createListRenderer($("projects"), (name) => name, createProjectRow);
  const renderBanks = createListRenderer(
    $("banks"),
    ({ name, status, version }) => [name, status, version].join(),
    createBankRow,
  );
  let projectNames = [];

  async function refresh() {
    const [{ projects }, { banks }] = await Promise.all([fetchJson("v1/projects"), fetchJson("v1/banks")]);
    projectNames = projects;
    renderProjects(projects);
    renderBanks(banks).forEach((row, index) => setText(row.querySelector(".hint"), describeBank(banks[index])));
  }

  const withRefresh = (action) => withErrorMessage(() => action().then(refresh));

  function createDeleteButton(kind, name, explanation) {
    const deleteResource = async () => {
      if (await confirmAction(`Delete the ${kind} ${name}?`, explanation, "Delete")) {
        await callApi(`v1/${kind}s/${name}`, { method: "DELETE" });
      }
    };
    return createIconButton("trash", `Delete the ${kind} ${name}`, withRefresh(deleteResource));
  }

  function createProjectRow(name) {
    const deleteButton = createDeleteButton(
      "project",
      name,
      "Its images and boxes are deleted for everyone. Its bank stays.",
    );
    return createElement(
      "li",
      {},
      createElement("a", { className: "name", href: `?project=${name}` }, name),
      deleteButton,
    );
  }

  function createBankRow(bank) {
    const isBuilding = bank.status === "building";
    const isUsable = bank.classes.length > 0;
    return createElement(
      "li",
      {},
      createElement(
        "div",
        { className: "name" },
        createElement("strong", {}, bank.name),
        createElement("p", { className: "hint" }),
      ),
      isUsable && createElement("span", { className: "badge" }, describeKind(bank)),
      isBuilding && createElement("button", { onclick: withRefresh(() => cancelBuild(bank)) }, "Cancel"),
      isUsable &&
        createIconButton(
          "download",
          `Download the bank ${bank.name}`,
          withErrorMessage(() => downloadBank(bank)),
        ),
      !isBuilding &&
        bank.name !== "default" &&
        createDeleteButton("bank", bank.name, "It is deleted for everyone who uses this service."),
    );
  }

  function findFreeName() {
    for (let number = 1; ; number++) if (!projectNames.includes(`project-${number}`)) return `project-${number}`;
  }

  const createProject = withErrorMessage(async (files) => {
    const name = $("project-name").value.trim() || findFreeName();
    try {
      // A slash or a name of dots would change the route, so the service gets a name that it refuses with its rule.
      await callApi(`v1/projects/${encodeURIComponent(name.replace(/^\.|\//g, " "))}`, { method: "PUT" });
    } catch (error) {
      $("project-name-error").textContent = `Cannot create “${name}”: ${error.message.replace(/^path\.name: /, "")}.`;
      $("project-name").focus();
      return;
    }
    controller.abort();
    history.pushState(null, "", `?project=${name}`);
    addEventListener("popstate", () => location.reload());
    await showProject(name, files);
  });

  $("new-project").onsubmit = (event) => {
    event.preventDefault();
    createProject([]);
  };
  listenForFiles(createProject, controller.signal);
  $("home").hidden = false;
  pollService(
    refresh,
    () => POLL_MILLISECONDS,
    () => !controller.signal.aborted,
  );
  await refresh();
}

function describeBank(bank) {
  if (bank.status === "building") return describeProgress(bank);
  if (bank.status === "failed") return `Failed: ${bank.error}`;
  const names = bank.classes.slice(0, MAX_LISTED_CLASSES).map(({ name }) => name);
  const suffix = bank.classes.length > names.length ? ", …" : "";
  return `${bank.model} · ${formatCount(bank.classes.length, "class", "classes")}: ${names.join(", ")}${suffix}`;
}
