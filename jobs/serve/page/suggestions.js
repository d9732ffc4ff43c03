// Keep the editor's suggestions in step with its image, the selected bank and the thresholds.

import { fetchJson } from "./api.js";
import { withErrorMessage } from "./messages.js";

const DEBOUNCE_MILLISECONDS = 120; // An image that is only passed with the arrow keys starts no detection.

export class SuggestionLoader {
  isLoading = false;
  #editor;
  #requestKey = null;
  #sourceKey = null;
  #controller = null;

  constructor(editor) {
    this.#editor = editor;
    editor.addEventListener("open", () => (this.#requestKey = null));
  }

  /** Load the suggestions of `bank`, which may be undefined, at `thresholds`. An unchanged request does nothing. */
  update(bank, thresholds) {
    const { image } = this.#editor;
    const sourceKey = JSON.stringify([image?.id, bank?.name]);
    const requestKey = JSON.stringify([sourceKey, bank?.version, thresholds]);
    if (requestKey === this.#requestKey) return;
    this.#requestKey = requestKey;
    this.#controller?.abort();
    this.#controller = new AbortController();
    this.isLoading = Boolean(image && bank);
    if (sourceKey !== this.#sourceKey) this.#editor.setSuggestions([]);
    this.#sourceKey = sourceKey;
    if (!this.isLoading) return;
    const options = { method: "POST", json: { bank: bank.name, thresholds }, signal: this.#controller.signal };
    setTimeout(
      withErrorMessage(() => this.#loadSuggestions(image, options)),
      DEBOUNCE_MILLISECONDS,
    );
  }

  async #loadSuggestions(image, options) {
    const result = await fetchJson(`${this.#editor.getImageUrl(image)}/suggestions`, options).catch((error) => ({
      error,
    }));
    if (options.signal.aborted) return;
    this.isLoading = false;
    this.#editor.setSuggestions(result.suggestions ?? []);
    if (result.error) throw result.error;
  }
}
