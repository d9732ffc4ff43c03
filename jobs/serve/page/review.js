// The editor on the images of `devit review --serve`. A saved image is a correction in the run's output.

import { fetchJson, pollService } from "./api.js";
import { $, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { getUrlParameter } from "./url.js";
import { showWorkspace } from "./workspace.js";

const URL_PREFIX = "v1/review";
const POLL_MILLISECONDS = 3000;

export async function showReview() {
  const editor = new Editor(URL_PREFIX);
  const review = await fetchJson(URL_PREFIX);
  const isReviewed = ({ id, reviewed }) => editor.annotations.get(id)?.content.reviewed ?? reviewed;

  /** Continue with the next image that is not reviewed, wrapping around at the end. */
  function confirmImage() {
    const { images, imageIndex } = editor;
    if (!editor.annotation.content.reviewed) editor.annotation.edit({ reviewed: true });
    const nextImage = [...images.slice(imageIndex + 1), ...images.slice(0, imageIndex)].find(
      (image) => !isReviewed(image),
    );
    if (nextImage) editor.openImage(nextImage);
  }

  showWorkspace(editor, `Review of ${review.name}`, {
    commands: {
      confirmImage: {
        group: "Correct",
        title: "Confirm the image, and continue",
        keys: ["Enter"],
        run: confirmImage,
        isEnabled: () => Boolean(editor.annotation),
      },
    },
    countBoxes: (label) => editor.annotation?.content.boxes.filter((box) => box.label === label).length ?? 0,
    getBadge: (image) =>
      isReviewed(image) ? { text: "✓", description: "reviewed" } : { text: "", description: "not reviewed" },
    render() {
      const reviewedCount = editor.images.filter(isReviewed).length;
      const hint =
        reviewedCount < editor.images.length
          ? "Fix every box, and add the missing ones. Dashed suggestions count only if you accept them."
          : "All images are reviewed, and the corrections are in the run's output. You can stop devit.";
      setText($("review-count"), `${reviewedCount} of ${editor.images.length} reviewed`);
      setText($("review-hint"), hint);
      $("review-progress").value = reviewedCount / (editor.images.length || 1);
    },
  });

  editor.addEventListener("open", async () => {
    const { image } = editor;
    const response = await fetchJson(`${editor.getImageUrl(image)}/suggestions`).catch(() => null); // They are optional.
    if (response && editor.image === image) editor.setSuggestions(response.suggestions);
  });
  await editor.setCollection(review, getUrlParameter("image") ?? review.images.find((image) => !isReviewed(image))?.id);
  pollService(
    async () => editor.setCollection(await fetchJson(URL_PREFIX)),
    () => POLL_MILLISECONDS,
  );
}
