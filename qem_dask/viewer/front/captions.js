// What a picture is called, from the request that gave it.

import { lengthText } from "./units.js";

const DETECTOR_NAMES = { bright: "Bright field", dark: "Dark field", disk: "Disk", ring: "Ring", all: "Whole detector" };

export function titleOf({ selection, detector, product, component }) {
  if (selection) {
    const { shape, row, column, rows, columns } = selection;
    if (shape === "position") return `At row ${row}, column ${column}`;
    if (shape === "region") return `Mean of ${rows} × ${columns} from ${row}, ${column}`;
    return "Mean of the scan";
  }
  if (product === "dpc") return "DPC phase";
  if (product === "com") return component === "both" ? "Centre of mass" : `Centre of mass, ${component}`;
  if (detector.shape === "point") return `Pixel ${detector.row}, ${detector.column}`;
  return DETECTOR_NAMES[product] ?? DETECTOR_NAMES[detector.shape];
}

// The title, and a round detector's radii in the scan's own unit.
export function captionOf(request, scan) {
  const { shape, inner, outer } = request.detector ?? {};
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
