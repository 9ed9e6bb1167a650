// The instrument: two linked panels, the choice of scan and product, and the scan's facts.

import { box, button, clamp, download, html, menu, numberField, press, prose, segments } from "./dom.js";
import { Panel } from "./panel.js";
import { Detector, presetsFor, Selection } from "./tools.js";
import { counted, factText, lengthText } from "./units.js";

const [FLAGGED, HOT] = [1, 2];
const HELD = { file: "read from disk", host: "in memory", gpu: "in GPU memory" };
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const PAGES = { PageUp: -1, PageDown: 1 };
const HINTS = [
  ["Drag", "move or resize"],
  ["← ↑ ↓ →", "step the position"],
  ["Wheel", "zoom"],
  ["Shift + drag", "pan"],
];
const QUICK_COUNTS = 1e9;
const TOAST_MS = 2500;

// The mean pattern, unless it would keep the user waiting. Then that of a region in the middle.
function firstSelection({ shape, location }) {
  const isQuick = location === "gpu" || shape.reduce((counts, size) => counts * size) < QUICK_COUNTS;
  const [rows, columns] = shape.map((size) => Math.min(size / 8, 32));
  const [row, column] = [rows, columns].map((length, axis) => (shape[axis] - length) / 2);
  return { shape: isQuick ? "all" : "region", row, column, rows, columns };
}

function dismissible(note) {
  const close = button("Dismiss", () => banner.remove(), { icon: "close" });
  const banner = html("p", { class: "qem-banner" }, html("span", {}, ...prose(note)), close);
  return banner;
}

export class Viewer {
  names = [];
  index = 0;
  scan = null; // Python's description of the scan that is shown
  isOpening = true;
  product = "sum";
  component = "both";
  rotation = 0;
  withoutHot = true;
  custom = null; // the last detector that was placed by hand

  constructor(parent, link, { isPage }) {
    this.isPage = isPage;
    this.detector = new Detector(() => this.update());
    this.selection = new Selection(() => this.update());
    this.panels = this.#makePanels(link);
    this.lost = html("p", { class: "qem-banner qem-lost", role: "alert", hidden: "" });
    this.notes = box("qem-notes");
    this.facts = html("dl");
    this.toast = html("div", { class: "qem-toast", role: "status", hidden: "" });
    const panels = box("qem-panels", ...this.panels.map((panel) => panel.element));
    this.element = html(
      "div",
      { class: "qem", tabindex: -1 },
      this.#makeHeader(),
      this.lost,
      this.notes,
      box("qem-body", panels, html("aside", { class: "qem-facts", "aria-label": "Facts" }, this.facts)),
      this.#makeFooter(),
      this.toast,
    );
    (isPage ? document : this.element).addEventListener("keydown", (event) => this.#onKey(event));
    parent.append(this.element);
    this.#showFacts(isPage && innerWidth >= 1280);
    this.#listenTo(link);
  }

  // Also after a lost connection has come back.
  start() {
    this.lanes.series.ask({});
  }

  update() {
    if (this.isOpening) return;
    const { index: scan, component, rotation, withoutHot, detector, selection } = this;
    if (detector.state.shape === "point") this.product = "sum"; // one pixel has no centre of mass
    const { product } = this;
    const [pattern, image] = this.panels;
    image.ask({ panel: "image", scan, withoutHot, product, component, rotation, detector: detector.state });
    pattern.ask({ panel: "pattern", scan, withoutHot, selection: selection.state });
    for (const panel of this.panels) panel.stage.draw();
    const preset = this.#presetOf(detector.state);
    if (!preset && detector.state.shape !== "all") this.custom = detector.state;
    this.productChoice.show(product === "sum" ? (preset ?? "custom") : product);
    this.componentChoice.hidden = product !== "com";
    this.rotationField.show(product === "dpc" ? rotation : undefined);
  }

  #makePanels(link) {
    const shared = {
      fileName: (request) => {
        const stem = this.names[request.scan].replace(/(_master)?\.\w+$/, "");
        return `${stem} ${this.#titleOf(request).toLowerCase()}`.replace(/[^\p{L}\p{N}.-]+/gu, "_");
      },
      saveTiff: (request, name) => this.lanes.tiff.ask({ ...request, name }),
      copy: (text) => this.#copy(text),
    };
    const { isPage } = this;
    const pattern = { name: "pattern", title: "Pattern", look: { map: "inferno", isLog: true, tails: [0, 0.001] } };
    const image = { name: "image", title: "Image", look: { map: "gray", isLog: false, tails: [0.002, 0.002] } };
    return [
      new Panel(
        { ...pattern, tool: this.detector, link, isPage },
        {
          ...shared,
          kindOf: ({ selection }) => selection.shape,
          captionOf: (request) => this.#titleOf(request),
          leftOut: ({ withoutHot }) => this.scan.marks.map((mark) => mark & (withoutHot ? FLAGGED | HOT : FLAGGED)),
          remarkAt: (row, column) => this.#remarkOnPixel(row, column),
        },
      ),
      new Panel(
        { ...image, tool: this.selection, link, isPage },
        {
          ...shared,
          kindOf: (request) => [request.product, request.component, request.detector.shape].join(),
          captionOf: (request) => [this.#titleOf(request), this.#anglesOf(request.detector)].filter(Boolean).join(", "),
          leftOut: () => null,
          remarkAt: () => "",
        },
      ),
    ];
  }

  #makeHeader() {
    const setting = (name) => (value) => {
      this[name] = value;
      this.update();
    };
    this.title = box("qem-title");
    this.productChoice = segments(
      "Product",
      {
        bright: ["Bright field", "The total over the bright disk"],
        dark: ["Dark field", "The total over a ring outside the bright disk"],
        custom: ["Custom", "The total over the detector that you last placed"],
        com: ["Centre of mass", "Where each pattern's centre lies"],
        dpc: ["DPC", "The phase, integrated from the centre of mass"],
      },
      (name) => this.#choose(name),
    );
    const components = { both: "Direction", row: "Row", column: "Column" };
    this.componentChoice = menu("Component", components, setting("component"));
    this.componentChoice.hidden = true;
    this.rotationField = numberField("Rotation in degrees", "rotation °", setting("rotation"));
    this.factsButton = button("The scan's facts", () => this.#showFacts(!this.hasFacts), { icon: "facts" });
    const theme = this.isPage ? [button("Light or dark", () => this.#switchTheme(), { icon: "theme" })] : [];
    return html(
      "header",
      { class: "qem-header" },
      this.title,
      this.productChoice.element,
      box("qem-end", this.componentChoice, this.rotationField.element, box("qem-actions", this.factsButton, ...theme)),
    );
  }

  #makeFooter() {
    this.summary = html("span", { class: "qem-summary" });
    const onchange = ({ target }) => {
      this.withoutHot = target.checked;
      this.update();
    };
    this.hotText = html("span");
    this.hotChoice = html(
      "label",
      { class: "qem-hot", hidden: "", title: "Pixels that the file does not flag, and that count far too much" },
      html("input", { type: "checkbox", checked: "", onchange }),
      this.hotText,
    );
    const hints = HINTS.map(([keys, effect]) => html("span", {}, html("b", {}, keys), effect));
    return html("footer", { class: "qem-footer" }, this.summary, this.hotChoice, box("qem-hints", ...hints));
  }

  #listenTo(link) {
    link.onProblem = (text) => Object.assign(this.lost, { hidden: !text, textContent: text });
    const fail = (text) => this.panels.forEach((panel) => panel.fail(text));
    const progress = (share) => this.panels.forEach((panel) => panel.showProgress(share, "Opening"));
    this.lanes = {
      series: link.lane("series", { progress, fail, reply: (series, data) => this.#takeSeries(series, data) }),
      scan: link.lane("scan", {
        progress,
        fail,
        reply: (scan, data, request) => {
          if (request.scan === this.index) this.#takeScan({ ...scan, marks: new Uint8Array(data) });
        },
      }),
      tiff: link.lane("tiff", {
        progress: (share) => this.#say(share === null ? "" : `Making the TIFF… ${Math.round(100 * share)}%`),
        fail: (text) => this.#say(text, 4 * TOAST_MS),
        reply: (_, data, { name }) => download(name, new Blob([data], { type: "image/tiff" })),
      }),
    };
  }

  #takeSeries({ names, colourMaps }, data) {
    this.names = names;
    const maps = colourMaps.map((name, index) => [name, new Uint32Array(data, index * 1024, 256)]);
    for (const panel of this.panels) panel.contrast.offer(Object.fromEntries(maps));
    this.#open(this.index);
  }

  #open(index) {
    Object.assign(this, { index, isOpening: true });
    for (const panel of this.panels) panel.suspend();
    this.#showTitle();
    for (const part of [this.facts, this.summary]) part.replaceChildren(); // they were another scan's
    this.lanes.scan.ask({ scan: index });
  }

  #showTitle() {
    const { names, index } = this;
    if (this.isPage) document.title = `${names[index]} · qem_dask`;
    if (names.length === 1) return this.title.replaceChildren(html("strong", { title: names[0] }, names[0]));
    if (!this.stepper) {
      const steps = { previous: -1, next: 1 };
      const [previous, next] = Object.entries(steps).map(([icon, step]) =>
        button(`The ${icon} scan`, () => this.#stepScan(step), { icon }),
      );
      const chooser = menu("Scan", names, (value) => this.#open(Number(value)));
      this.stepper = { previous, next, chooser, count: html("span") };
      this.title.replaceChildren(box("qem-segments", previous, next), chooser, this.stepper.count);
    }
    this.stepper.previous.disabled = index === 0;
    this.stepper.next.disabled = index === names.length - 1;
    this.stepper.chooser.value = index;
    this.stepper.count.textContent = `${index + 1} of ${names.length}`;
  }

  #stepScan(step) {
    const index = clamp(this.index + step, 0, this.names.length - 1);
    if (index !== this.index) this.#open(index);
  }

  #takeScan(scan) {
    const [positions, pixels] = [scan.shape.slice(0, 2), scan.shape.slice(2)];
    if (String(pixels) !== String(this.detector.size)) this.custom = null;
    this.presets = presetsFor(pixels, scan.disk);
    this.detector.resize(pixels, { ...this.presets.bright, shape: this.product === "sum" ? "disk" : "all" });
    this.selection.resize(positions, firstSelection(scan));
    this.panels[0].reshape(pixels, scan.scales.slice(2));
    this.panels[1].reshape(positions, scan.scales.slice(0, 2));
    const shape = `${positions.join(" × ")} positions · ${pixels.join(" × ")} pixels`;
    this.summary.textContent = `${shape} · ${scan.dtype} · ${HELD[scan.location]}`;
    this.hotChoice.hidden = !scan.hot;
    this.hotText.textContent = `Leave out ${counted(scan.hot, "hot pixel")}`;
    this.notes.replaceChildren(...scan.notes.map(dismissible));
    this.facts.replaceChildren(
      ...scan.facts.flatMap(([label, value]) => [html("dt", {}, label), html("dd", {}, ...prose(factText(label, value)))]),
    );
    Object.assign(this, { scan, isOpening: false });
    this.update();
  }

  #choose(name) {
    if (!this.scan) return;
    const { bright } = this.presets;
    const summed = { ...this.presets, custom: this.custom ?? { ...bright, outer: Math.max(bright.outer / 2, 1) } };
    this.product = name in summed ? "sum" : name;
    this.detector.set(summed[name] ?? { shape: "all" });
    this.update();
  }

  #presetOf(detector) {
    const matches = (preset) => Object.entries(preset).every(([key, value]) => detector[key] === value);
    return Object.keys(this.presets).find((name) => matches(this.presets[name]));
  }

  #titleOf({ selection, detector, product, component }) {
    if (selection) {
      const { shape, row, column, rows, columns } = selection;
      if (shape === "position") return `At row ${row}, column ${column}`;
      if (shape === "region") return `Mean of ${rows} × ${columns} from ${row}, ${column}`;
      return `Mean of ${counted(this.scan.shape[0] * this.scan.shape[1], "position")}`;
    }
    if (product === "dpc") return "DPC phase";
    if (product === "com") return component === "both" ? "Centre of mass" : `Centre of mass, ${component}`;
    if (detector.shape === "point") return `Pixel ${detector.row}, ${detector.column}`;
    const names = { bright: "Bright field", dark: "Dark field", disk: "Disk", ring: "Ring" };
    return names[this.#presetOf(detector) ?? detector.shape] ?? "Whole detector";
  }

  #anglesOf({ shape, inner, outer }) {
    const [down, across] = this.scan.scales.slice(2);
    const { step, unit } = down.step === across.step ? across : {};
    const radii = { disk: [outer], ring: [inner, outer] }[shape] ?? [];
    const lengths = radii.map((radius) => lengthText(radius * (step ?? 1), unit));
    const text = lengths.join(" to ").replace(/ \S+ to /, " to "); // the unit once
    return shape === "disk" ? `radius ${text}` : text;
  }

  #remarkOnPixel(row, column) {
    const { marks, shape, scales, disk } = this.scan;
    const mark = marks[row * shape[3] + column];
    if (mark) return mark === HOT ? "hot" : "flagged";
    if (!scales[2].step) return "";
    const offsets = [row, column].map((at, axis) => (at - disk.center[axis]) * scales[2 + axis].step);
    return `at ${lengthText(Math.hypot(...offsets), scales[2].unit)}`;
  }

  #onKey(event) {
    // A notebook still saves and runs its cells, but a stray "dd" must not delete this one.
    if (event.altKey || event.ctrlKey || event.metaKey || (event.shiftKey && event.key === "Enter")) return;
    event.stopPropagation();
    if (event.target.matches("select, textarea, input[type=number]") || !this.names.length) return;
    if (event.key in ARROWS) this.selection.step(...ARROWS[event.key].map((step) => step * (event.shiftKey ? 10 : 1)));
    else if (event.key in PAGES) this.#stepScan(PAGES[event.key]);
    else return;
    event.preventDefault();
  }

  #showFacts(isShown) {
    this.hasFacts = isShown;
    this.facts.parentElement.hidden = !isShown;
    press(this.factsButton, isShown);
  }

  #switchTheme() {
    const { dataset } = this.element;
    const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = isDark ? "light" : "dark";
  }

  async #copy(text) {
    try {
      await navigator.clipboard.writeText(text);
      this.#say("Python copied", TOAST_MS);
    } catch {
      // A notebook served over plain HTTP has no clipboard.
      const code = html("textarea", { readonly: "", rows: 8, "aria-label": "Python", onblur: () => this.#say("") }, text);
      this.#say("Copy this:");
      this.toast.append(code);
      code.focus();
      code.select();
    }
  }

  #say(text, milliseconds) {
    clearTimeout(this.toastTimer);
    this.toast.hidden = !text;
    if (text) this.toast.textContent = text;
    if (milliseconds) this.toastTimer = setTimeout(() => this.#say(""), milliseconds);
  }
}
