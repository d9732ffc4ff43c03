// The list of images. A thumbnail is fetched when it scrolls into view.

import { fetchBlob } from "./api.js";
import { $, createElement, createListRenderer, setText } from "./dom.js";

/** Show the images of `editor`, each with the badge {text, description} of `getBadge(image)`. Returns the renderer. */
export function createImageList(editor, getBadge) {
  const pendingThumbnails = new Map(); // From element to URL.
  let isLoading = false;
  let currentRow = null;

  /** One at a time, so that the requests never queue ahead of the displayed image. */
  async function loadThumbnails() {
    if (isLoading || !(editor.pixels || editor.loadError)) return;
    isLoading = true;
    for (const [element, url] of pendingThumbnails) {
      observer.unobserve(element);
      pendingThumbnails.delete(element);
      const blob = await fetchBlob(url).catch(() => null); // Opening the image reports the error.
      if (!blob) continue;
      element.onload = () => URL.revokeObjectURL(element.src);
      element.src = URL.createObjectURL(blob);
    }
    isLoading = false;
  }

  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) pendingThumbnails.set(target, target.dataset.url);
      else pendingThumbnails.delete(target);
    }
    loadThumbnails();
  });

  function createRow(image) {
    const thumbnail = createElement("img", { alt: "" });
    thumbnail.dataset.url = `${editor.getImageUrl(image)}/views/thumbnail`;
    observer.observe(thumbnail);
    const name = createElement("span", { className: "name" }, image.name.split("/").at(-1));
    const properties = { title: image.name, tabIndex: -1, onclick: () => editor.openImage(image) };
    return createElement(
      "li",
      {},
      createElement("button", properties, thumbnail, name, createElement("span", { className: "badge", role: "img" })),
    );
  }

  function markCurrentRow(row) {
    const hadFocus = $("images").contains(document.activeElement);
    if (currentRow) Object.assign(currentRow.firstChild, { ariaCurrent: null, tabIndex: -1 });
    currentRow = row;
    if (!row) return;
    Object.assign(row.firstChild, { ariaCurrent: true, tabIndex: 0 });
    row.scrollIntoView({ block: "nearest" });
    if (hadFocus) row.firstChild.focus();
  }

  const renderRows = createListRenderer($("images"), ({ id }) => id, createRow);
  return () => {
    const rows = renderRows(editor.images);
    rows.forEach((row, index) => {
      const { text, description } = getBadge(editor.images[index]);
      const badge = row.firstChild.lastChild;
      setText(badge, text);
      if (badge.ariaLabel !== description) badge.ariaLabel = description;
    });
    if (rows[editor.imageIndex] !== currentRow) markCurrentRow(rows[editor.imageIndex]);
    loadThumbnails();
  };
}
