// The API client. It prompts for the token when that is needed, and retries when the service is overloaded.

import { createElement } from "./dom.js";
import { promptForText } from "./messages.js";

export const NO_RESPONSE = 0;
export const UNAUTHORIZED = 401;
export const NOT_FOUND = 404;
export const CONFLICT = 409;
export const UNPROCESSABLE = 422;
const TOO_MANY_REQUESTS = 429;
const MAX_ATTEMPTS = 5;
const TOKEN_PREFIX = "#token=";
const DOWNLOAD_MILLISECONDS = 60_000;
let tokenPrompt = null; // Concurrent requests share one prompt.

/** Move the token of the printed URL to session storage, so that the address bar and bookmarks do not contain it. */
function storeTokenFromUrl() {
  if (!location.hash.startsWith(TOKEN_PREFIX)) return;
  sessionStorage.setItem("token", decodeURIComponent(location.hash.slice(TOKEN_PREFIX.length)));
  history.replaceState(null, "", location.pathname + location.search);
  document.querySelector("dialog:has([type=password])")?.close();
}

storeTokenFromUrl();
addEventListener("hashchange", storeTokenFromUrl);

/** Create an error that `withErrorMessage` treats as expected. */
export const createApiError = (message, status) => Object.assign(new Error(message), { status });

/** Fetch `path` with the token, the fetch `options`, and `json` as the body. An error has the response's `status`. */
export async function callApi(path, { json, ...options } = {}) {
  for (let attempt = 1; ; attempt++) {
    const token = sessionStorage.getItem("token");
    const headers = {
      ...(token && { Authorization: `Bearer ${token}` }),
      ...(json && { "Content-Type": "application/json" }),
    };
    const response = await fetch(path, { body: JSON.stringify(json), ...options, headers }).catch(throwNoResponse);
    if (response.ok) return response;
    if (response.status === UNAUTHORIZED) {
      if (token === sessionStorage.getItem("token")) await (tokenPrompt ??= promptForToken(Boolean(token)));
    } else if (response.status === TOO_MANY_REQUESTS && attempt < MAX_ATTEMPTS) {
      await sleep(1000 * response.headers.get("Retry-After"));
    } else {
      const { detail } = await response.json().catch(() => ({}));
      throw createApiError(detail ?? `The service returned ${response.status}.`, response.status);
    }
  }
}

/** Call `callApi`, and parse the response as JSON. */
export const fetchJson = async (path, options) => (await callApi(path, options)).json().catch(throwNoResponse);

/** Call `callApi`, and read the response as a blob. */
export const fetchBlob = async (path, options) => (await callApi(path, options)).blob().catch(throwNoResponse);

/** Save the response of `path` as the file `fileName`. */
export async function downloadFile(path, fileName) {
  const href = URL.createObjectURL(await fetchBlob(path));
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MILLISECONDS);
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Call `refresh` whenever the page is visible and `getInterval()` milliseconds have passed, until `isActive()` fails. */
export async function pollService(refresh, getInterval, isActive = () => true) {
  while (await sleep(getInterval()).then(isActive)) {
    if (document.hidden) continue;
    await refresh().catch((error) => {
      if (error.status === undefined) reportError(error); // After any failed request, the next poll tries again.
    });
  }
}

function throwNoResponse() {
  throw createApiError("The service does not respond.", NO_RESPONSE);
}

async function promptForToken(wasRejected) {
  const explanation = wasRejected
    ? "That token is not the service's."
    : "Open the URL that devit printed, or enter its token or the value of DEVIT_TOKEN.";
  const token = await promptForText("Access token", explanation, { type: "password", pattern: "[ -~]+" });
  if (token) sessionStorage.setItem("token", token);
  tokenPrompt = null;
}
