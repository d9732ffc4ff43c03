// Line icons, as SVG paths on a grid of 20 by 20.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const EYE = "M2 10Q10 0 18 10Q10 20 2 10ZM8 10a2 2 0 1 0 4 0a2 2 0 1 0-4 0";
const PATHS = {
  check: "M4 10.5l4 4l8-9",
  cross: "M5 5l10 10M15 5L5 15",
  download: "M10 3v10M6 9l4 4l4-4M4 17h12",
  draw: "M9 14H3V4h12v5M15 12v6M12 15h6",
  eye: EYE,
  "eye-off": `${EYE}M4 17L16 3`,
  fit: "M3 7V3h4M13 3h4v4M17 13v4h-4M7 17H3v-4",
  keyboard: "M2 5h16v10H2ZM5.5 8.5h0M8.5 8.5h0M11.5 8.5h0M14.5 8.5h0M7 12h6",
  left: "M12 4l-6 6l6 6",
  minus: "M4 10h12",
  pencil: "M4 16l1-4l8-8l3 3l-8 8Z",
  plus: "M4 10h12M10 4v12",
  pointer: "M5 3l11 7l-5 1.5l-3 5Z",
  redo: "M13 4l4 4l-4 4M17 8H7a4 4 0 0 0 0 8h3",
  right: "M8 4l6 6l-6 6",
  trash: "M3 6h14M8 6V3h4v3M5 6l1 11h8l1-11",
  undo: "M7 4L3 8l4 4M3 8h10a4 4 0 0 1 0 8h-3",
  warning: "M10 3l8 14H2ZM10 8.5v3.5M10 14.5h0",
};

/** Create the decorative icon `name`. */
export function createIcon(name) {
  const icon = document.createElementNS(SVG_NAMESPACE, "svg");
  icon.setAttribute("viewBox", "0 0 20 20");
  icon.ariaHidden = true;
  icon.appendChild(document.createElementNS(SVG_NAMESPACE, "path")).setAttribute("d", PATHS[name]);
  return icon;
}
