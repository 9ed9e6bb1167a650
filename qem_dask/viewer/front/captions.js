// What a picture is called, from the request that gave it.

import { lengthText } from "./units.js";

const DETECTOR_NAMES = { bright: "Bright field", dark: "Dark field", disk: "Disk", ring: "Ring", all: "Whole detector" };

// Which patterns are shown. The menu of statistics stands before this, unless it is one position.
function placeOf({ shape, row, column, rows, columns }) {
  if (shape === "position") return `At row ${row}, column ${column}`;
  return shape === "region" ? `of ${rows} × ${columns} from ${row}, ${column}` : "of the scan";
}

function titleOf({ selection, statistic, detector, product, component }) {
  if (selection) return selection.shape === "position" ? placeOf(selection) : `${statistic} ${placeOf(selection)}`;
  if (product === "dpc") return "DPC phase";
  if (product === "com") return component === "both" ? "Centre of mass" : `Centre of mass, ${component}`;
  if (detector.shape === "point") return `Pixel ${detector.row}, ${detector.column}`;
  return DETECTOR_NAMES[product] ?? DETECTOR_NAMES[detector.shape];
}

// For an image, the title and a round detector's radii in the scan's own unit.
export function captionOf(request, scan) {
  if (request.selection) return placeOf(request.selection);
  const { shape, inner, outer } = request.detector;
  const [down, across] = scan.scales.slice(2);
  const { step, unit } = down.step === across.step ? across : {};
  const text = (radius) => lengthText(radius * (step ?? 1), unit);
  const title = titleOf(request);
  if (shape === "disk") return `${title}, radius ${text(outer)}`;
  if (shape === "ring") return `${title}, ${text(inner).split(" ")[0]} to ${text(outer)}`;
  return title;
}

export function fileNameOf(request, scanName) {
  const stem = scanName.replace(/(_master)?\.\w+$/, "");
  return `${stem} ${titleOf(request).toLowerCase()}`.replace(/[^\p{L}\p{N}.-]+/gu, "_");
}
