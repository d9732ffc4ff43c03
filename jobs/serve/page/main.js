// The entry point. It opens a review, a project or the start page.

import { NOT_FOUND, UNPROCESSABLE } from "./api.js";
import { showHome } from "./home.js";
import { createIcon } from "./icons.js";
import { showMessage, withErrorMessage } from "./messages.js";
import { showProject } from "./project.js";
import { showReview } from "./review.js";
import { getUrlParameter } from "./url.js";

async function showPage() {
  if (document.documentElement.dataset.mode === "review") return showReview();
  const projectName = getUrlParameter("project");
  if (!projectName) return showHome();
  try {
    await showProject(projectName);
  } catch (error) {
    if (![NOT_FOUND, UNPROCESSABLE].includes(error.status)) throw error;
    showMessage(`Cannot open the project: ${error.message}.`, { isError: true });
    await showHome();
  }
}

for (const button of document.querySelectorAll("[data-icon]")) button.prepend(createIcon(button.dataset.icon));
await withErrorMessage(showPage)();
