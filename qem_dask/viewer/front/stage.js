// Where a picture lies: zoom, pan, the scale bar, and the pointer as a place in the data.
// A place is {row, column}, with whole numbers at the centres of pixels, as in Python.

import { box, button, clamp, html, onDrag, svg } from "./dom.js";
import { scaleBar } from "./units.js";

const MARGIN = 10;
const LONGEST = 6; // times the other side; a thinner picture is stretched, or it would be a hairline
const LARGEST_PIXEL = 80;
const KEY_ROOM = 60;
const ZOOM_STEP = 1.5;

export class Stage {
  canvas = html("canvas", { class: "qem-picture" });
  overlay = svg("svg", { class: "qem-overlay" });
  rows = 1;
  columns = 1;
  scales = [{}, {}];
  #zoom = 1;
  #middle = { row: 0, column: 0 };
  #bar = box("qem-scale-bar");
  #tool;
  #hover;
  #pointer = null; // the pointer's last event, while it is over the stage
  #isPressed = false;

  // `tool` draws itself, and says what a press would drag. `hover` gets the place under the pointer, or null.
  constructor(label, tool, { hover, isPage }) {
    this.#tool = tool;
    this.#hover = hover;
    this.zoomButtons = box(
      "qem-zoom",
      button("Zoom in", () => this.#zoomBy(ZOOM_STEP), { icon: "plus" }),
      button("Zoom out", () => this.#zoomBy(1 / ZOOM_STEP), { icon: "minus" }),
      button("Fit", () => this.#zoomBy(0), { icon: "fit" }),
    );
    const surface = html("div", { class: "qem-surface", tabindex: 0, role: "img", "aria-label": label });
    surface.append(this.canvas, this.overlay);
    this.surface = surface;
    this.element = box("qem-stage", surface, this.#bar);
    onDrag(surface, (event) => this.#grab(event));
    surface.addEventListener("pointermove", (event) => {
      if (!event.buttons) surface.style.cursor = event.shiftKey ? "grab" : tool.hitTest(this.#placeOf(event), this).cursor;
      this.#point(event);
    });
    surface.addEventListener("pointerleave", () => this.#point(null));
    surface.addEventListener("lostpointercapture", () => (this.#isPressed = false));
    surface.addEventListener("wheel", (event) => {
      // In a notebook the wheel scrolls, until the picture has been clicked.
      if (!isPage && !event.ctrlKey && !surface.matches(":focus")) return;
      event.preventDefault();
      this.#zoomBy(ZOOM_STEP ** clamp(-event.deltaY / 100, -1, 1), this.#placeOf(event));
    });
    new ResizeObserver(() => this.draw()).observe(surface);
  }

  reshape([rows, columns], scales) {
    const isSame = rows === this.rows && columns === this.columns;
    Object.assign(this, { rows, columns, scales });
    this.#zoomBy(isSame ? 1 : 0);
  }

  // How many times higher than wide a pixel is drawn.
  get aspect() {
    const [down, across] = this.scales.map(({ step }) => step ?? 1);
    return (clamp((this.rows * down) / (this.columns * across), 1 / LONGEST, LONGEST) * this.columns) / this.rows;
  }

  x = (column) => this.width / 2 + (column - this.#middle.column) * this.pixelWidth;
  y = (row) => this.height / 2 + (row - this.#middle.row) * this.pixelHeight;

  draw() {
    const { rows, columns } = this;
    [this.width, this.height] = [this.surface.clientWidth, this.surface.clientHeight];
    if (Math.min(this.width, this.height) <= 2 * MARGIN) return;
    const [width, height] = [this.width - 2 * MARGIN, this.height - 2 * MARGIN];
    this.pixelWidth = this.#zoom * Math.min(width / columns, height / rows / this.aspect);
    this.pixelHeight = this.pixelWidth * this.aspect;
    const inView = (at, size, visible) => {
      const slack = Math.max(size - visible, 0) / 2;
      return clamp(at, (size - 1) / 2 - slack, (size - 1) / 2 + slack);
    };
    this.#middle = {
      row: inView(this.#middle.row, rows, height / this.pixelHeight),
      column: inView(this.#middle.column, columns, width / this.pixelWidth),
    };
    Object.assign(this.canvas.style, {
      left: `${this.x(-0.5)}px`,
      top: `${this.y(-0.5)}px`,
      width: `${columns * this.pixelWidth}px`,
      height: `${rows * this.pixelHeight}px`,
      imageRendering: this.pixelWidth * devicePixelRatio < 1.5 ? "auto" : "pixelated",
    });
    const { pixels, text } = scaleBar(Math.min(columns, width / this.pixelWidth) / 4, this.scales[1]);
    this.#bar.textContent = text;
    // For what sits in the picture's lower corners, or beneath them if there is room.
    const below = Math.max(this.y(-0.5), 0);
    const lengths = {
      bar: pixels * this.pixelWidth,
      side: Math.max(this.x(-0.5), 0) + 8,
      end: below > KEY_ROOM ? below - KEY_ROOM : below + 8,
    };
    for (const [name, length] of Object.entries(lengths)) this.element.style.setProperty(`--${name}`, `${length}px`);
    this.overlay.replaceChildren(...this.#tool.shapes(this));
    this.#point(this.#pointer); // the data may have moved beneath it
  }

  // Pans no further than it takes to have the tool in view. A drag is left alone, or it would run away.
  followTool() {
    const { extent } = this.#tool;
    if (!extent || this.#isPressed || !this.pixelWidth) return;
    const sides = { row: [this.height, this.pixelHeight], column: [this.width, this.pixelWidth] };
    for (const [axis, [length, pixel]] of Object.entries(sides)) {
      const reach = Math.max((length / 2 - MARGIN) / pixel - 0.5, 0);
      const limits = [extent[1][axis] - reach, extent[0][axis] + reach];
      this.#middle[axis] = clamp(this.#middle[axis], Math.min(...limits), Math.max(...limits));
    }
    this.draw();
  }

  #point(event) {
    this.#pointer = event;
    this.#hover(event && this.#placeOf(event));
  }

  #placeOf({ clientX, clientY }) {
    const { left, top } = this.surface.getBoundingClientRect();
    return {
      row: this.#middle.row + (clientY - top - this.height / 2) / this.pixelHeight,
      column: this.#middle.column + (clientX - left - this.width / 2) / this.pixelWidth,
    };
  }

  #zoomBy(factor, fixed = this.#middle) {
    const most = Math.max((LARGEST_PIXEL * this.#zoom) / (this.pixelWidth ?? 1), 1);
    const zoom = clamp(this.#zoom * factor, 1, Math.max(most, this.#zoom));
    const towards = (axis) => fixed[axis] + ((this.#middle[axis] - fixed[axis]) * this.#zoom) / zoom;
    this.#middle = { row: towards("row"), column: towards("column") };
    this.#zoom = zoom;
    this.draw();
  }

  #grab(event) {
    if (event.button > 1) return null;
    this.#isPressed = true;
    this.surface.focus({ preventScroll: true });
    const start = this.#placeOf(event);
    const { drag } = event.shiftKey || event.button === 1 ? {} : this.#tool.hitTest(start, this);
    drag?.(start);
    return (move) => {
      const place = this.#placeOf(move);
      if (drag) return drag(place);
      this.#middle.row += start.row - place.row;
      this.#middle.column += start.column - place.column;
      this.draw();
    };
  }
}
