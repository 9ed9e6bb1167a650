// The viewer: two linked panels, the choice of scan and product, and the scan's facts.

import { captionOf, fileNameOf } from "./captions.js";
import { Choices, usesCenters } from "./choices.js";
import { box, button, clamp, download, html, menu, numberField, press, withCodeFlags, segments } from "./dom.js";
import { OrientationControls } from "./orientation.js";
import { Panel } from "./panel.js";
import { Detector, Selection } from "./tools.js";
import { counted, factText, lengthText } from "./units.js";

const [FLAGGED, HOT] = [1, 2];
const LOCATIONS = { file: "read from disk", host: "in memory", gpu: "in GPU memory" };
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const PAGES = { PageUp: -1, PageDown: 1 };
const HINTS = [
  ["Drag", "move or resize"],
  ["← ↑ ↓ →", "step the position"],
  ["Wheel", "zoom"],
  ["Shift + drag", "pan"],
];
const TOAST_MS = 2500;

function dismissible(note) {
  const close = button("Dismiss", () => banner.remove(), { icon: "close" });
  const banner = html("p", { class: "qem-banner" }, html("span", {}, ...withCodeFlags(note)), close);
  return banner;
}

export class Viewer {
  names = [];
  index = 0;
  scan = null; // Python's description of the scan that is shown
  isOpening = true;
  choices = new Choices();

  constructor(parent, link, { isPage, savedChoices }) {
    this.isPage = isPage;
    Object.assign(this.choices, savedChoices);
    this.detector = new Detector((detector) => {
      this.choices.placeDetector(this.scan, detector);
      this.update();
      this.panels[0].stage.followTool();
    });
    this.selection = new Selection((selection) => {
      this.choices.placeSelection(this.scan, selection);
      this.update();
      this.panels[1].stage.followTool();
    });
    this.panels = this.#makePanels(link);
    this.connectionProblem = html("p", { class: "qem-banner qem-lost", role: "alert", hidden: "" });
    this.notes = box("qem-notes");
    this.facts = html("dl");
    this.toast = html("div", { class: "qem-toast", role: "status", hidden: "" });
    const panels = box("qem-panels", ...this.panels.map((panel) => panel.element));
    this.element = html(
      "div",
      { class: "qem", tabindex: -1 },
      this.#makeHeader(),
      this.connectionProblem,
      this.notes,
      box("qem-body", panels, html("aside", { class: "qem-facts", "aria-label": "Facts" }, this.facts)),
      this.#makeFooter(),
      this.toast,
    );
    (isPage ? document : this.element).addEventListener("keydown", (event) => this.#onKey(event));
    if (isPage) this.element.dataset.theme = localStorage.getItem("theme") ?? "";
    parent.append(this.element);
    this.#showFacts(isPage && innerWidth >= 1280);
    this.#listenTo(link);
  }

  // Asks for the series, at first and after a lost connection has come back.
  start() {
    this.lanes.series.ask({});
  }

  // Brings the controls and the pictures into line with the choices.
  update() {
    const { scan, choices, detector, selection } = this;
    if (!scan) return;
    const { component, orientation, statistic } = choices;
    const product = choices.productOn(scan);
    const withoutHot = choices.withoutHot ?? scan.withoutHot;
    detector.show(scan.shape.slice(2), choices.detectorOn(scan));
    selection.show(scan.shape.slice(0, 2), choices.selectionOn(scan));
    for (const panel of this.panels) panel.stage.draw();
    detector.shapeChoice.disable(usesCenters(product) ? ["point"] : []); // one pixel has no centre of mass
    this.productChoice.show(product);
    this.productChoice.disable(scan.disk ? [] : ["bright", "dark"]);
    Object.assign(this.componentChoice, { hidden: product !== "com", value: component });
    Object.assign(this.statisticChoice, { hidden: selection.state.shape === "position", value: statistic });
    this.hotBox.checked = withoutHot;
    this.orientationControls.showChosen(orientation);
    this.orientationControls.element.hidden = !(product === "dpc" || (product === "com" && component === "both"));
    if (this.isOpening) return;
    const common = { scan: this.index, withoutHot };
    const [pattern, image] = this.panels;
    image.ask({ ...common, panel: "image", product, component, orientation, detector: detector.state });
    pattern.ask({ ...common, panel: "pattern", selection: selection.state, statistic });
  }

  #choose(changes) {
    Object.assign(this.choices, changes);
    this.update();
  }

  #makePanels(link) {
    const fileName = (request) => fileNameOf(request, this.names[request.scan]);
    const shared = {
      fileName,
      captionOf: (request) => captionOf(request, this.scan),
      saveTiff: (request) => this.lanes.tiff.ask({ ...request, name: `${fileName(request)}.tif` }),
      copyPython: (request) => this.lanes.python.ask(request),
    };
    const { isPage } = this;
    const { colourings } = this.choices;
    const statistics = { mean: "Mean", max: "Max", variance: "Variance" };
    this.statisticChoice = menu("Statistic", statistics, (statistic) => this.#choose({ statistic }));
    const pattern = { name: "pattern", title: "Pattern", options: [this.statisticChoice], colouring: colourings.pattern };
    const image = { name: "image", title: "Image", colouring: colourings.image };
    return [
      new Panel(
        { ...pattern, tool: this.detector, link, isPage },
        {
          ...shared,
          kindOf: ({ selection, statistic }) => [selection.shape, statistic].join(),
          excluded: ({ withoutHot }) => this.scan.marks.map((mark) => mark & (withoutHot ? FLAGGED | HOT : FLAGGED)),
          noteAt: (row, column) => this.#noteOnPixel(row, column),
        },
      ),
      new Panel(
        { ...image, tool: this.selection, link, isPage },
        {
          ...shared,
          kindOf: ({ product, component, detector }) => [usesCenters(product) && product, component, detector.shape].join(),
          noteAt: () => "",
          shown: ({ orientation }) => orientation && this.orientationControls.showUsed(orientation),
        },
      ),
    ];
  }

  #makeHeader() {
    this.title = box("qem-title");
    this.productChoice = segments(
      "Product",
      {
        bright: ["Bright field", "The total over the direct beam"],
        dark: ["Dark field", "The total over a ring outside the direct beam"],
        custom: ["Custom", "The total over the detector that you last placed"],
        com: ["Centre of mass", "Where each pattern's centre lies"],
        dpc: ["DPC", "The phase, integrated from the centre of mass"],
      },
      (product) => this.#choose({ product }),
    );
    const components = { both: "Direction", row: "Row", column: "Column" };
    this.componentChoice = menu("Component", components, (component) => this.#choose({ component }));
    this.componentChoice.hidden = true;
    this.factsButton = button("The scan's facts", () => this.#showFacts(!this.hasFacts), { icon: "facts" });
    const theme = this.isPage ? [button("Light or dark", () => this.#switchTheme(), { icon: "theme" })] : [];
    this.orientationControls = new OrientationControls((orientation) => this.#choose({ orientation }));
    const options = box("qem-options", this.componentChoice, this.orientationControls.element);
    return html(
      "header",
      { class: "qem-header" },
      this.title,
      this.productChoice.element,
      box("qem-end", options, box("qem-actions", this.factsButton, ...theme)),
    );
  }

  #makeFooter() {
    this.summary = html("span", { class: "qem-summary" });
    this.hotBox = html("input", { type: "checkbox", onchange: ({ target }) => this.#choose({ withoutHot: target.checked }) });
    this.hotText = html("span");
    this.hotChoice = html(
      "label",
      { class: "qem-hot", hidden: "", title: "Pixels that the file does not flag, and that count far too much" },
      this.hotBox,
      this.hotText,
    );
    const hints = HINTS.map(([keys, effect]) => html("span", {}, html("b", {}, keys), effect));
    return html("footer", { class: "qem-footer" }, this.summary, this.hotChoice, box("qem-hints", ...hints));
  }

  #listenTo(link) {
    link.onProblem = (text) => Object.assign(this.connectionProblem, { hidden: !text, textContent: text });
    link.onChange = () => this.#open(this.index);
    const fail = (text) => this.panels.forEach((panel) => panel.fail(text));
    const progress = (share) => this.panels.forEach((panel) => panel.showProgress(share, "Opening"));
    this.lanes = {
      series: link.lane("series", { progress, fail, reply: (series, data) => this.#receiveSeries(series, data) }),
      scan: link.lane("scan", {
        progress,
        fail,
        reply: (scan, data, request) => {
          if (request.scan === this.index) this.#receiveScan({ ...scan, marks: new Uint8Array(data) });
        },
      }),
      tiff: link.lane("tiff", {
        progress: (share) => this.#showToast(share === null ? "" : `Making the TIFF… ${Math.round(100 * share)}%`),
        fail: (text) => this.#showToast(text, 4 * TOAST_MS),
        reply: (_, data, { name }) => download(name, new Blob([data], { type: "image/tiff" })),
      }),
      python: link.lane("python", {
        fail: (text) => this.#showToast(text, 4 * TOAST_MS),
        reply: ({ code }) => this.#copy(code),
      }),
    };
  }

  #receiveSeries({ names, colourMaps }, data) {
    this.names = names;
    const maps = colourMaps.map((name, index) => [name, new Uint32Array(data, index * 1024, 256)]);
    for (const panel of this.panels) panel.contrast.setColourMaps(Object.fromEntries(maps));
    this.#open(Math.max(names.indexOf(this.choices.scanName), 0));
  }

  #open(index) {
    Object.assign(this, { index, isOpening: true });
    this.choices.scanName = this.names[index];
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

  #receiveScan(scan) {
    const [positions, pixels] = [scan.shape.slice(0, 2), scan.shape.slice(2)];
    this.panels[0].reshape(pixels, scan.scales.slice(2));
    this.panels[1].reshape(positions, scan.scales.slice(0, 2));
    const shape = `${positions.join(" × ")} positions · ${pixels.join(" × ")} pixels`;
    this.summary.textContent = `${shape} · ${scan.dtype} · ${LOCATIONS[scan.location]}`;
    this.hotChoice.hidden = !scan.hot;
    this.hotText.textContent = `Leave out ${counted(scan.hot, "hot pixel")}`;
    this.notes.replaceChildren(...scan.notes.map(dismissible));
    this.facts.replaceChildren(
      ...scan.facts.flatMap(([label, value]) => [html("dt", {}, label), html("dd", {}, ...withCodeFlags(factText(label, value)))]),
    );
    Object.assign(this, { scan, isOpening: false });
    this.update();
  }

  #noteOnPixel(row, column) {
    const { marks, shape, scales, disk } = this.scan;
    const mark = marks[row * shape[3] + column];
    if (mark === HOT) return this.hotBox.checked ? "hot, left out" : "hot";
    if (mark) return "flagged, left out";
    if (!scales[2].step || !disk) return "";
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
    localStorage.setItem("theme", dataset.theme);
  }

  async #copy(text) {
    try {
      await navigator.clipboard.writeText(text);
      this.#showToast("Python copied", TOAST_MS);
    } catch {
      // A notebook served over plain HTTP has no clipboard.
      const code = html("textarea", { readonly: "", rows: 8, "aria-label": "Python", onblur: () => this.#showToast("") }, text);
      this.#showToast("Copy this:");
      this.toast.append(code);
      code.focus();
      code.select();
    }
  }

  #showToast(text, milliseconds) {
    clearTimeout(this.toastTimer);
    this.toast.hidden = !text;
    if (text) this.toast.textContent = text;
    if (milliseconds) this.toastTimer = setTimeout(() => this.#showToast(""), milliseconds);
  }
}
