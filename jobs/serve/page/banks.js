// What the home page and a project's panel both say about a bank, and do with it.

import { callApi, downloadFile } from "./api.js";

export const describeKind = ({ fitted }) => (fitted ? "Fitted" : "Not fitted");

export function describeProgress({ progress }) {
  return progress ? `${progress.stage}: ${progress.completed_count} of ${progress.total_count}` : "Starting the build…";
}

/** Save `bank` as a file, with `thresholds` in place of its own. */
export function downloadBank({ name }, thresholds = {}) {
  return downloadFile(
    `v1/banks/${name}/file?${new URLSearchParams({ thresholds: JSON.stringify(thresholds) })}`,
    `${name}.safetensors`,
  );
}

export const cancelBuild = ({ name }) => callApi(`v1/banks/${name}/build`, { method: "DELETE" });
