// Values from Python, and their colours.

import { clamp } from "./dom.js";
import { valueText } from "./units.js";

const ARRAYS = {
  uint16: Uint16Array,
  uint32: Uint32Array,
  int32: Int32Array,
  uint64: BigUint64Array,
  int64: BigInt64Array,
  float32: Float32Array,
  float64: Float64Array,
};
const SAMPLE = 16384;
const LEVELS = 4096; // more than a map has colours, since the log scale spreads the lowest ones
const LOG_GAIN = 1000;
const NO_VALUE = 0xff6b5f3d; // ABGR: a slate blue that is in no colour map

const curve = (bend) => Uint8Array.from({ length: LEVELS }, (_, level) => 256 * bend(level / LEVELS));
const LINEAR = curve((share) => share);
const LOGARITHMIC = curve((share) => Math.log1p(LOG_GAIN * share) / Math.log1p(LOG_GAIN));

// The number of the colour for each level between the limits.
export const levelsOf = (isLog) => (isLog ? LOGARITHMIC : LINEAR);

export function putPixels(canvas, pixels, width) {
  Object.assign(canvas, { width, height: pixels.length / width });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width), 0, 0);
}

// A sorted sample of the finite values. A stride of a prime keeps clear of a crystal's columns.
function sortedSample(values, leftOut) {
  const count = Math.min(values.length, SAMPLE);
  const stride = count < values.length ? 1_000_003 : 1;
  const sample = new Float64Array(count);
  let taken = 0;
  for (let turn = 0; turn < count; turn++) {
    const at = (turn * stride) % values.length;
    if (Number.isFinite(values[at]) && !leftOut?.[at]) sample[taken++] = values[at];
  }
  return sample.subarray(0, taken).sort();
}

const quantile = (sorted, share) => sorted[Math.round(share * (sorted.length - 1))] ?? 0;

// Hue is the direction, and brightness the length from 0 to 1.
export function wheelColour(down, across, length) {
  const hue = (Math.atan2(down, across) * 3) / Math.PI + 6;
  const channel = (offset) => {
    const turn = (offset + hue) % 6;
    return 255 * length * (1 - clamp(Math.min(turn, 4 - turn), 0, 1));
  };
  return (255 << 24) | (channel(1) << 16) | (channel(3) << 8) | channel(5);
}

export class Picture {
  // Two planes are a field of vectors, which is shown by each one's difference from the mean.
  constructor({ shape, dtype, unit }, data, leftOut) {
    [this.rows, this.columns] = shape.slice(-2);
    this.unit = unit;
    this.leftOut = leftOut;
    this.exact = new ARRAYS[dtype](data);
    this.values = dtype.endsWith("int64") ? Float64Array.from(this.exact, Number) : this.exact;
    if (shape.length === 3) {
      const size = this.rows * this.columns;
      const [down, across] = [0, size].map((start) => {
        const plane = this.exact.subarray(start, start + size);
        const sample = sortedSample(plane);
        const mean = sample.reduce((total, value) => total + value, 0) / sample.length;
        return plane.map((value) => value - mean);
      });
      this.shifts = { down, across };
      this.values = down.map((value, at) => Math.sqrt(value ** 2 + across[at] ** 2));
    }
    this.sample = sortedSample(this.values, leftOut);
  }

  // The lowest and the highest value, which a sample may miss.
  get range() {
    const { values, leftOut } = this;
    let [low, high] = [Infinity, -Infinity];
    for (let at = 0; at < values.length; at++) {
      const value = values[at];
      if (!Number.isFinite(value) || leftOut?.[at]) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
    return low > high ? [0, 1] : [low, high > low ? high : low + Math.max(1, Math.abs(low) / 1e6)];
  }

  // Without the `tails`, unless they are all there is, as in a frame with a few electrons.
  limits(tails) {
    const low = this.shifts ? 0 : quantile(this.sample, tails[0]);
    const high = quantile(this.sample, 1 - tails[1]);
    return high > low ? [low, high] : this.range;
  }

  textAt(row, column) {
    const at = row * this.columns + column;
    const planes = this.shifts ? [at, at + this.values.length] : [at];
    return `${planes.map((each) => valueText(this.exact[each])).join(", ")} ${this.unit}`.trim();
  }

  paint(canvas, { limits: [low, high], isLog, colours }) {
    const { values, leftOut, shifts } = this;
    const levels = levelsOf(isLog);
    const pixels = new Uint32Array(values.length);
    const gain = LEVELS / (high - low);
    for (let at = 0; at < values.length; at++) {
      const level = levels[clamp((values[at] - low) * gain, 0, LEVELS - 1) | 0];
      if (Number.isNaN(values[at]) || leftOut?.[at]) pixels[at] = NO_VALUE;
      else pixels[at] = shifts ? wheelColour(shifts.down[at], shifts.across[at], level / 255) : colours[level];
    }
    putPixels(canvas, pixels, this.columns);
  }
}
