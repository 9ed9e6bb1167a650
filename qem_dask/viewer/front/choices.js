// What the user has chosen, as plain values that a reload can bring back.
// A preset is worked out from each scan's beam, and never stored. The user's own detector and the mask
// of the centre of mass are stored apart, for each size of frame.

const DARK_FIELD_FROM = 1.2; // times the disk's radius, to stay clear of its soft edge
const QUICK_COUNTS = 1e9;

const positionsOf = (scan) => scan.shape.slice(0, 2);
const pixelsOf = (scan) => scan.shape.slice(2);

export const usesCenters = (product) => product === "com" || product === "dpc";

// The detectors for bright and dark field. Without a beam they only give the user's own detectors a place to start.
function presetsOn(scan) {
  const size = pixelsOf(scan);
  const { center, radius } = scan.disk ?? { center: size.map((side) => (side - 1) / 2), radius: Math.min(...size) / 4 };
  const [row, column] = center;
  const edge = Math.min(row, column, size[0] - 1 - row, size[1] - 1 - column);
  const inner = DARK_FIELD_FROM * radius;
  // A disk that nearly fills the detector leaves only its corners dark.
  const outer = edge > 1.1 * inner ? edge : Math.max(Math.hypot(...size) / 2, inner);
  return {
    bright: { shape: "disk", row, column, inner: 0, outer: radius },
    dark: { shape: "ring", row, column, inner, outer },
  };
}

// The whole scan or, if its mean pattern would keep the user waiting, a region in the middle.
function firstSelection({ shape, location }) {
  const isQuick = location === "gpu" || shape.reduce((counts, size) => counts * size) < QUICK_COUNTS;
  const [rows, columns] = shape.map((size) => Math.min(size / 8, 32));
  const [row, column] = [rows, columns].map((length, axis) => (shape[axis] - length) / 2);
  return { shape: isQuick ? "all" : "region", row, column, rows, columns };
}

export class Choices {
  scanName = null;
  product = "bright"; // or dark, custom, total (over the whole detector), com or dpc
  component = "both";
  statistic = "mean"; // or max or variance, of the patterns that are selected
  orientation = null; // the detector's {rotation, mirrored}; null leaves them to each scan
  withoutHot = null; // null leaves it to each scan
  customDetectors = {};
  masks = {};
  selections = {};
  // Of each panel. `tails` are the shares of the lowest and the highest values that automatic limits leave out.
  colourings = {
    pattern: { map: "inferno", isLog: true, tails: [0, 0.001] },
    image: { map: "gray", isLog: false, tails: [0.002, 0.002] },
  };

  productOn(scan) {
    const needsBeam = this.product === "bright" || this.product === "dark";
    return needsBeam && !scan.disk ? "custom" : this.product;
  }

  detectorOn(scan) {
    const { bright, dark } = presetsOn(scan);
    const custom = this.customDetectors[pixelsOf(scan)] ?? { ...bright, outer: Math.max(bright.outer / 2, 1) };
    const mask = this.masks[pixelsOf(scan)] ?? { ...bright, shape: "all" };
    return { bright, dark, custom, total: { ...custom, shape: "all" }, com: mask, dpc: mask }[this.productOn(scan)];
  }

  placeDetector(scan, detector) {
    if (usesCenters(this.product)) {
      this.masks[pixelsOf(scan)] = detector;
    } else if (detector.shape === "all") {
      this.product = "total";
    } else {
      this.product = "custom";
      this.customDetectors[pixelsOf(scan)] = detector;
    }
  }

  selectionOn(scan) {
    return (this.selections[positionsOf(scan)] ??= firstSelection(scan));
  }

  placeSelection(scan, selection) {
    this.selections[positionsOf(scan)] = selection;
  }
}
