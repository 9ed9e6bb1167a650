// What is dragged over the panels: the detector over the pattern, and the selection over the image.
// Each has its controls, its `shapes` on a stage, and a `hitTest`, which says what a press at a place would drag.

import { box, clamp, numberField, segments, svg } from "./dom.js";

const HIT_DISTANCE = 8; // screen pixels within which a press hits an edge
const KNOB = 4; // a knob's radius, in screen pixels

const tenths = (value) => Math.round(value * 10) / 10;
const outlined = (d) => ["qem-halo", "qem-line"].map((name) => svg("path", { class: name, d }));
const knob = (cx, cy) => svg("circle", { class: "qem-knob", cx, cy, r: KNOB });

// A pixel's outline, with four ticks that point at it.
function crosshair(stage, { row, column }) {
  const [x, y] = [stage.x(column), stage.y(row)];
  const [w, h] = [stage.pixelWidth, stage.pixelHeight].map((size) => Math.max(size / 2, 4));
  const ticks = `M${x - w} ${y}h-8M${x + w} ${y}h8M${x} ${y - h}v-8M${x} ${y + h}v8`;
  return outlined(`M${x - w} ${y - h}h${2 * w}v${2 * h}h${-2 * w}z${ticks}`);
}

class Tool {
  size = null; // of the picture
  state = { shape: "all" };
  #moved;

  // Each of `fields` is a key of the state, its label, its short text and the shapes that have it.
  // `moved` gets each state that the user makes.
  constructor(name, shapes, fields, moved) {
    this.#moved = moved;
    this.shapeChoice = segments(name, shapes, (shape) => this.set({ shape }));
    this.fields = fields.map(([key, label, text, usedBy]) => ({
      key,
      usedBy,
      ...numberField(label, text, (value) => this.set(this.typed(key, value))),
    }));
    const inputs = box("qem-group", ...this.fields.map((field) => field.element));
    this.element = box("qem-tool", this.shapeChoice.element, inputs);
  }

  show(size, state) {
    this.size = size;
    this.state = this.constrained(state, {});
    const { shape } = this.state;
    this.shapeChoice.show(shape);
    for (const { key, usedBy, show } of this.fields) show(usedBy.includes(shape) ? this.state[key] : undefined);
  }

  set(changes) {
    if (!this.size) return;
    const state = this.constrained({ ...this.state, ...changes }, changes);
    if (JSON.stringify(state) !== JSON.stringify(this.state)) this.#moved(state);
  }

  // The first and the last pixel that a zoomed view should show of the tool.
  get extent() {
    const { shape, row, column, rows, columns } = this.state;
    if (shape === "all") return null;
    const first = { row, column };
    return [first, shape === "region" ? { row: row + rows - 1, column: column + columns - 1 } : first];
  }

  // The changes that a typed number makes.
  typed(key, value) {
    return { [key]: value };
  }
}

export class Detector extends Tool {
  constructor(moved) {
    const placed = ["point", "disk", "ring"];
    super(
      "Detector",
      {
        point: ["Point", "One detector pixel"],
        disk: ["Disk", "A round detector"],
        ring: ["Ring", "An annular detector"],
        all: ["All", "The whole detector"],
      },
      [
        ["row", "Detector row", "row", placed],
        ["column", "Detector column", "col", placed],
        ["outer", "Radius", "radius", ["disk"]],
        ["inner", "Inner radius", "radii", ["ring"]],
        ["outer", "Outer radius", "", ["ring"]],
      ],
      moved,
    );
  }

  // The nearest state that is possible on this picture.
  constrained({ shape, row, column, inner, outer }, changes) {
    const round = shape === "point" ? Math.round : tenths;
    const radius = (value) => tenths(clamp(value, 0, Math.hypot(...this.size)));
    if (changes.shape === "ring" && !("inner" in changes) && !(inner > 0 && inner < outer)) inner = outer / 2;
    if (shape === "ring" && inner > outer) [inner, outer] = "inner" in changes ? [inner, inner] : [outer, outer];
    [row, column] = [row, column].map((at, axis) => round(clamp(at, 0, this.size[axis] - 1)));
    return { shape, row, column, inner: radius(inner), outer: radius(outer) };
  }

  get radii() {
    return { disk: ["outer"], ring: ["outer", "inner"] }[this.state.shape] ?? [];
  }

  shapes(stage) {
    const { state } = this;
    if (state.shape === "all") return [];
    if (state.shape === "point") return crosshair(stage, state);
    const [x, y] = [stage.x(state.column), stage.y(state.row)];
    const axes = this.radii.map((key) => [state[key] * stage.pixelWidth, state[key] * stage.pixelHeight]);
    const d = axes.map(([a, b]) => `M${x - a} ${y}a${a} ${b} 0 1 0 ${2 * a} 0a${a} ${b} 0 1 0 ${-2 * a} 0z`).join("");
    return [
      svg("path", { class: "qem-area", d }),
      ...outlined(`${d}M${x - 5} ${y}h10M${x} ${y - 5}v10`),
      ...axes.map(([a, b]) => knob(x + a * Math.SQRT1_2, y - b * Math.SQRT1_2)),
    ];
  }

  hitTest(start, stage) {
    const from = this.state;
    if (from.shape === "all") return { cursor: "grab" };
    const distance = ({ row, column }) => Math.hypot(row - from.row, column - from.column);
    const gap = (key) => Math.abs(distance(start) - from[key]);
    const [edge] = this.radii.sort((one, other) => gap(one) - gap(other));
    // The middle of a small disk still moves it, unless the knob has come to lie there.
    const isNearer = gap(edge) < distance(start) || from[edge] * stage.pixelWidth < KNOB;
    if (edge && gap(edge) * stage.pixelWidth < HIT_DISTANCE && isNearer) {
      const drag = (place) => this.set({ [edge]: from[edge] + distance(place) - distance(start) });
      return { cursor: "nesw-resize", drag };
    }
    const isInside = edge && distance(start) < from.outer;
    const anchor = isInside ? start : from;
    return {
      cursor: isInside ? "move" : "crosshair",
      drag: ({ row, column }) =>
        this.set({ row: from.row + row - anchor.row, column: from.column + column - anchor.column }),
    };
  }
}

export class Selection extends Tool {
  constructor(moved) {
    const placed = ["position", "region"];
    super(
      "Selection",
      {
        position: ["Position", "The pattern at one position"],
        region: ["Region", "The mean, max or variance of the patterns in a rectangle"],
        all: ["All", "The mean, max or variance of all the patterns"],
      },
      [
        ["row", "Scan row", "row", placed],
        ["column", "Scan column", "col", placed],
        ["rows", "Rows of the region", "size", ["region"]],
        ["columns", "Columns of the region", "", ["region"]],
      ],
      moved,
    );
  }

  constrained({ shape, row, column, rows, columns }) {
    const lengths = [rows, columns].map((length, axis) => clamp(Math.round(length), 1, this.size[axis]));
    [row, column] = [row, column].map((at, axis) =>
      clamp(Math.round(at), 0, this.size[axis] - (shape === "region" ? lengths[axis] : 1)),
    );
    return { shape, row, column, rows: lengths[0], columns: lengths[1] };
  }

  // A typed number is kept, and the others adjust to it, so the four numbers can be typed in any order.
  typed(key, value) {
    const axis = ["row", "column"].indexOf(key);
    if (axis < 0 || this.state.shape !== "region") return { [key]: value };
    const length = ["rows", "columns"][axis];
    return { [key]: value, [length]: Math.min(this.state[length], this.size[axis] - Math.round(value)) };
  }

  step(down, across) {
    const { shape, row, column } = this.state;
    this.set({ shape: shape === "all" ? "position" : shape, row: row + down, column: column + across });
  }

  // Clockwise from the top left.
  get corners() {
    const { row, column, rows, columns } = this.state;
    return [[0, 0], [0, columns], [rows, columns], [rows, 0]].map(([down, across]) => ({
      row: row - 0.5 + down,
      column: column - 0.5 + across,
    }));
  }

  shapes(stage) {
    if (this.state.shape === "all") return [];
    if (this.state.shape === "position") return crosshair(stage, this.state);
    const points = this.corners.map(({ row, column }) => [stage.x(column), stage.y(row)]);
    const d = `M${points.join("L")}z`;
    return [svg("path", { class: "qem-area", d }), ...outlined(d), ...points.map((point) => knob(...point))];
  }

  hitTest(start, stage) {
    const { state: from, corners } = this;
    if (from.shape !== "region") {
      return { cursor: "crosshair", drag: (place) => this.set({ shape: "position", ...place }) };
    }
    const near = corners.findIndex(
      ({ row, column }) =>
        Math.hypot((row - start.row) * stage.pixelHeight, (column - start.column) * stage.pixelWidth) < HIT_DISTANCE,
    );
    if (near >= 0) {
      const [top, left] = [from.row, from.column];
      const [bottom, right] = [top + from.rows - 1, left + from.columns - 1];
      const cornerPixels = [[top, left], [top, right], [bottom, right], [bottom, left]];
      const [anchor, opposite] = [near, (near + 2) % 4].map((index) => {
        const [row, column] = cornerPixels[index];
        return { row, column };
      });
      const drag = ({ row, column }) =>
        this.#span(opposite, { row: anchor.row + row - start.row, column: anchor.column + column - start.column });
      return { cursor: near % 2 ? "nesw-resize" : "nwse-resize", drag };
    }
    if (["row", "column"].every((axis) => corners[0][axis] < start[axis] && start[axis] < corners[2][axis])) {
      const drag = ({ row, column }) =>
        this.set({ row: from.row + row - start.row, column: from.column + column - start.column });
      return { cursor: "move", drag };
    }
    return { cursor: "crosshair", drag: (place) => this.#span(start, place) };
  }

  // Selects the region from one pixel to another, both included.
  #span(one, other) {
    const [[row, rows], [column, columns]] = ["row", "column"].map((axis, index) => {
      const ends = [one, other].map((place) => clamp(Math.round(place[axis]), 0, this.size[index] - 1));
      return [Math.min(...ends), Math.abs(ends[0] - ends[1]) + 1];
    });
    this.set({ row, column, rows, columns });
  }
}
