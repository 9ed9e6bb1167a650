// A histogram with two limits to drag, the log scale and the colour map.

import { box, button, clamp, html, menu, numberField, onDrag, press, svg } from "./dom.js";
import { curveOf, putPixels } from "./picture.js";
import { significant } from "./units.js";

const BINS = 96;
const RAMP = 256;
const DIVERGING = "RdBu_r";
const MAP_NAMES = { gray: "Grey", [DIVERGING]: "Blue-red" };

export class Contrast {
  #fixed = null; // limits that the user set
  #picture = null;
  #span = [0, 1]; // of the histogram
  #maps = {};
  #colouring;
  #changed;

  // `colouring` is {map, isLog, tails}. The user's choices are written into it, so that a reload keeps them.
  constructor(colouring, changed) {
    this.#colouring = colouring;
    this.#changed = changed;
    this.bars = svg("path");
    this.ramp = html("canvas");
    this.window = box("qem-window", this.ramp);
    const plot = svg("svg", { viewBox: `0 0 ${BINS} 1`, preserveAspectRatio: "none" }, this.bars);
    this.histogram = html("div", { class: "qem-histogram", title: "Drag a limit" }, plot, this.window);
    this.fields = ["Lower limit", "Upper limit"].map((label, end) =>
      numberField(label, "", (value) => this.#typeLimit(end, value)),
    );
    this.auto = button("Follow the values", () => this.#set(this.#fixed ? null : this.limits), { text: "Auto" });
    this.log = button("Logarithmic scale", () => this.#set(this.#fixed, !this.isLog), { text: "Log" });
    this.menu = html("select");
    const [lower, upper] = this.fields.map((field) => field.element);
    this.element = box(
      "qem-contrast",
      box("qem-limits", lower, this.histogram, upper),
      box("qem-group", this.auto, this.log, this.menu),
    );
    onDrag(this.histogram, (event) => this.#grab(event));
  }

  get map() {
    return this.#colouring.map;
  }

  get isLog() {
    return this.#colouring.isLog;
  }

  get limits() {
    return this.#fixed ?? this.#automaticLimits;
  }

  // The diverging map is white at 0, where the values have both signs.
  get #automaticLimits() {
    const [low, high] = this.#picture?.limits(this.#colouring.tails) ?? [0, 1];
    const reach = Math.max(-low, high);
    return this.map === DIVERGING && low < 0 && high > 0 ? [-reach, reach] : [low, high];
  }

  get colours() {
    return this.#maps[this.map];
  }

  setColourMaps(maps) {
    this.#maps = maps;
    const names = Object.keys(maps).map((name) => [name, MAP_NAMES[name] ?? name[0].toUpperCase() + name.slice(1)]);
    const chooser = menu("Colour map", Object.fromEntries(names), (name) => {
      this.#colouring.map = name;
      this.#changed();
    });
    chooser.value = this.map;
    this.menu.replaceWith(chooser);
    this.menu = chooser;
  }

  useAutomaticLimits() {
    this.#fixed = null;
  }

  show(picture) {
    this.#plot(picture);
    const [low, high] = this.limits;
    const [left, right] = [low, high].map((limit) => this.#placeOf(limit));
    Object.assign(this.window.style, { left: `${100 * left}%`, right: `${100 * (1 - right)}%` });
    // Enough digits to tell the limits apart.
    const digits = clamp(3 + Math.ceil(Math.log10(Math.max(-low, high) / (high - low))), 3, 15);
    [low, high].forEach((limit, end) =>
      this.fields[end].show(Math.abs(limit) >= 10 ** digits ? Math.round(limit) : significant(limit, digits)),
    );
    press(this.auto, !this.#fixed);
    press(this.log, this.isLog);
    this.menu.disabled = Boolean(picture.shifts);
    const colours = picture.shifts ? this.#maps.gray : this.colours;
    const ramp = Uint32Array.from({ length: RAMP }, (_, at) => {
      const share = (this.#valueAt(left + ((right - left) * at) / RAMP) - low) / (high - low);
      return colours[Math.floor(255 * curveOf(this.isLog).forward(clamp(share, 0, 1)))];
    });
    putPixels(this.ramp, ramp, RAMP);
  }

  // From 0 to 1 along the histogram, whose axis is logarithmic when the colours are.
  #placeOf(value) {
    const [first, last] = this.#span;
    return curveOf(this.isLog).forward(clamp((value - first) / (last - first), 0, 1));
  }

  #valueAt(place) {
    const [first, last] = this.#span;
    return first + (last - first) * curveOf(this.isLog).inverse(clamp(place, 0, 1));
  }

  #plot(picture) {
    this.#picture = picture;
    const [[lowest, highest], [low, high]] = [picture.range, this.#automaticLimits];
    // One outlier must not squeeze the rest into a single bar.
    this.#span = [Math.min(low, Math.max(lowest, 2 * low - high)), Math.max(high, Math.min(highest, 2 * high - low))];
    const counts = new Array(BINS).fill(0);
    for (const value of picture.sample) counts[Math.min(Math.floor(BINS * this.#placeOf(value)), BINS - 1)]++;
    const tallest = Math.log1p(Math.max(1, ...counts));
    this.bars.setAttribute("d", `M0 1${counts.map((count) => `V${1 - Math.log1p(count) / tallest}h1`).join("")}V1z`);
  }

  #grab(event) {
    const { left, width } = this.histogram.getBoundingClientRect();
    const placeOf = ({ clientX }) => (clientX - left) / width;
    const [low, high] = this.limits.map((limit) => this.#placeOf(limit));
    const end = Number(placeOf(event) > (low + high) / 2);
    const drag = (move) => this.#dragLimit(end, this.#valueAt(placeOf(move)));
    drag(event);
    return drag;
  }

  // A limit that is typed past the other takes it along, since that one is likely to be typed next.
  #typeLimit(end, value) {
    const [low, high] = this.limits;
    if (end === 0) this.#set([value, value < high ? high : value + (high - low)]);
    else this.#set([low < value ? low : value - (high - low), value]);
  }

  #dragLimit(end, value) {
    const limits = this.limits.with(end, value);
    if (limits[0] < limits[1]) this.#set(limits);
  }

  #set(fixed, isLog = this.isLog) {
    this.#fixed = fixed;
    this.#colouring.isLog = isLog;
    this.#changed();
  }
}
