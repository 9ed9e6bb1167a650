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

// `forward` takes a share of the values to a share of the colours, and `levels` has the colour's number for each.
function curve(forward, inverse) {
  return { forward, inverse, levels: Uint8Array.from({ length: LEVELS }, (_, level) => 256 * forward(level / LEVELS)) };
}
const identity = (share) => share;
const LINEAR = curve(identity, identity);
const LOGARITHMIC = curve(
  (share) => Math.log1p(LOG_GAIN * share) / Math.log1p(LOG_GAIN),
  (share) => Math.expm1(share * Math.log1p(LOG_GAIN)) / LOG_GAIN,
);

export const curveOf = (isLog) => (isLog ? LOGARITHMIC : LINEAR);

export function putPixels(canvas, pixels, width) {
  Object.assign(canvas, { width, height: pixels.length / width });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width), 0, 0);
}

// A sorted sample of the finite values. A stride of a prime keeps clear of a crystal's columns.
function sortedSample(values, excluded) {
  const count = Math.min(values.length, SAMPLE);
  const stride = count < values.length ? 1_000_003 : 1;
  const sample = new Float64Array(count);
  let taken = 0;
  for (let turn = 0; turn < count; turn++) {
    const at = (turn * stride) % values.length;
    if (Number.isFinite(values[at]) && !excluded?.[at]) sample[taken++] = values[at];
  }
  return sample.subarray(0, taken).sort();
}

const quantile = (sorted, share) => sorted[Math.round(share * (sorted.length - 1))] ?? 0;

// Red, green and blue of each hue, from a half turn back to a half turn on.
const HUES = [5, 3, 1].map((offset) =>
  Float32Array.from({ length: 361 }, (_, degrees) => {
    const turn = (offset + 3 + degrees / 60) % 6;
    return 255 * (1 - clamp(Math.min(turn, 4 - turn), 0, 1));
  }),
);

// Hue is the direction, and brightness the length from 0 to 1.
export function wheelColour(down, across, length) {
  const hue = Math.round((Math.atan2(down, across) * 180) / Math.PI) + 180;
  return (255 << 24) | ((length * HUES[2][hue]) << 16) | ((length * HUES[1][hue]) << 8) | (length * HUES[0][hue]);
}

// A field of vectors, and their lengths. A plain loop is several times faster than `map`.
function shiftsOf(planes) {
  const size = planes.length / 2;
  const [down, across] = [planes.subarray(0, size), planes.subarray(size)];
  const lengths = new Float64Array(size);
  for (let at = 0; at < size; at++) lengths[at] = Math.sqrt(down[at] * down[at] + across[at] * across[at]);
  return { down, across, lengths };
}

export class Picture {
  // Two planes of values are centres of mass. After them come the beam's shifts, which are what is drawn.
  constructor({ shape, dtype, unit }, data, excluded) {
    [this.rows, this.columns] = shape.slice(-2);
    this.unit = unit;
    this.excluded = excluded;
    this.exact = new ARRAYS[dtype](data, 0, shape.reduce((count, size) => count * size));
    this.values = dtype.endsWith("int64") ? Float64Array.from(this.exact, Number) : this.exact;
    if (shape.length === 3) {
      this.shifts = shiftsOf(new Float32Array(data, this.exact.byteLength));
      this.values = this.shifts.lengths;
    }
    this.sample = sortedSample(this.values, excluded);
    this.range = this.#findRange();
  }

  // The lowest and the highest value, which a sample may miss.
  #findRange() {
    const { values, excluded } = this;
    let [low, high] = [Infinity, -Infinity];
    for (let at = 0; at < values.length; at++) {
      const value = values[at];
      if (!Number.isFinite(value) || excluded?.[at]) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
    return low > high ? [0, 1] : [low, high > low ? high : low + Math.max(1, Math.abs(low) / 1e6)];
  }

  // The range without its `tails`, unless the tails are all there is, as in a frame with a few electrons.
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
    const { values, excluded, shifts } = this;
    const { levels } = curveOf(isLog);
    const pixels = new Uint32Array(values.length);
    const gain = LEVELS / (high - low);
    for (let at = 0; at < values.length; at++) {
      const level = levels[clamp((values[at] - low) * gain, 0, LEVELS - 1) | 0];
      if (Number.isNaN(values[at]) || excluded?.[at]) pixels[at] = NO_VALUE;
      else pixels[at] = shifts ? wheelColour(shifts.down[at], shifts.across[at], level / 255) : colours[level];
    }
    putPixels(canvas, pixels, this.columns);
  }
}
