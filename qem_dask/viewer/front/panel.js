// One panel: a picture with its tool, contrast, readout and progress, and its export buttons.

import { Contrast } from "./contrast.js";
import { box, button, download, html, withCodeFlags } from "./dom.js";
import { Picture, putPixels, wheelColour } from "./picture.js";
import { Stage } from "./stage.js";
import { scaleBar } from "./units.js";

const SMALLEST_PNG = 768; // a smaller picture is enlarged by a whole factor
const WHEEL = 96;
const BUSY_AFTER_MS = 300; // work that ends sooner shows no progress

export class Panel {
  #picture = null;
  #shown = null; // the request that gave the picture
  #asked = null;
  #place = null;
  #frame = null;
  #busyTimer = null;

  // `host` knows the scan. Given a request, it has kindOf, captionOf, fileName, excluded, saveTiff and copyPython.
  // `host` also has noteAt(row, column), and shown(message), which gets each reply that is shown.
  constructor({ name, title, options = [], tool, colouring, link, isPage }, host) {
    this.host = host;
    this.contrast = new Contrast(colouring, () => this.#paintSoon());
    this.stage = new Stage(title, tool, { isPage, hover: (place) => this.#readOut(place) });
    this.caption = html("span", { class: "qem-caption" });
    this.readout = html("output", { class: "qem-readout" });
    this.problem = html("p", { class: "qem-problem", role: "alert", hidden: "" });
    this.busy = html("div", { class: "qem-busy", role: "progressbar", "aria-label": title, hidden: "" });
    this.key = colourWheel();
    this.stage.element.append(this.key, this.problem, this.busy);
    this.actions = html(
      "fieldset",
      { class: "qem-actions", disabled: "" },
      button("Save the picture as shown", () => this.#savePng(), { icon: "save", text: "PNG" }),
      button("Save the values", () => host.saveTiff(this.#shown), { icon: "save", text: "TIFF" }),
      button("Copy the Python that gives these values", () => host.copyPython(this.#shown), {
        icon: "code",
        text: "Python",
      }),
    );
    this.element = html(
      "section",
      { class: "qem-panel", "data-panel": name, "aria-label": title },
      box("qem-heading", html("strong", {}, title), ...options, this.caption, this.actions),
      tool.element,
      this.stage.element,
      box("qem-status", this.readout, this.stage.zoomButtons),
      this.contrast.element,
    );
    this.lane = link.lane(name, {
      progress: (share) => this.showProgress(share),
      reply: (message, data, request) => this.#receive(message, data, request),
      fail: (text) => this.fail(text),
    });
  }

  ask(request) {
    const text = JSON.stringify(request);
    if (text !== this.#asked) this.lane.ask(request);
    this.#asked = text;
  }

  // Drops the replies that are under way, since another scan is being opened.
  suspend() {
    this.#asked = null;
    this.lane.forget();
  }

  showProgress(share, verb = "Computing") {
    const isKnown = share > 0 && share < 1;
    if (share === null) this.#hideBusy();
    else this.#busyTimer ??= setTimeout(() => this.#showBusy(), BUSY_AFTER_MS);
    this.busy.textContent = isKnown ? `${verb} ${Math.floor(100 * share)}%` : `${verb}…`;
    this.busy.style.setProperty("--share", isKnown ? share : 0);
    this.element.setAttribute("aria-busy", share !== null);
  }

  #showBusy() {
    this.busy.hidden = false;
    this.element.classList.add("qem-stale");
  }

  #hideBusy() {
    clearTimeout(this.#busyTimer);
    this.#busyTimer = null;
    this.busy.hidden = true;
  }

  // The last picture stays until the next one comes, if it fits, so that a series does not flicker.
  reshape(size, scales) {
    const fits = String(size) === String([this.stage.rows, this.stage.columns]);
    this.stage.reshape(size, scales);
    if (!fits) this.#clear();
  }

  // The old picture goes, so that nobody takes it for what was asked for.
  fail(text) {
    this.#clear();
    this.#showProblem(text);
  }

  #clear() {
    this.#picture = null;
    this.caption.textContent = "";
    Object.assign(this.stage.canvas, { width: this.stage.columns, height: this.stage.rows });
    this.#showProblem(null);
  }

  #receive(message, data, request) {
    const kindOf = this.host.kindOf;
    if (this.#shown && kindOf(this.#shown) !== kindOf(request)) this.contrast.useAutomaticLimits();
    this.#shown = request;
    this.#picture = new Picture(message, data, this.host.excluded?.(request));
    this.caption.textContent = this.caption.title = this.host.captionOf(request);
    this.#hideBusy(); // a drag that keeps getting pictures is not slow work
    this.element.classList.remove("qem-stale");
    this.#showProblem(null);
    this.#paintSoon();
    this.host.shown?.(message);
  }

  #showProblem(text) {
    this.problem.replaceChildren(...withCodeFlags(text ?? ""));
    this.problem.hidden = !text;
    this.actions.disabled = !this.#picture;
    this.key.hidden = !this.#picture?.shifts;
    this.#readOut(this.#place);
  }

  #paintSoon() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      if (!this.#picture) return;
      this.contrast.show(this.#picture);
      this.#picture.paint(this.stage.canvas, this.contrast);
    });
  }

  #readOut(place) {
    this.#place = place;
    const picture = this.#picture;
    const [row, column] = [place?.row, place?.column].map((at) => Math.round(at) + 0);
    const isInside = picture && row >= 0 && row < picture.rows && column >= 0 && column < picture.columns;
    if (!isInside) return this.readout.replaceChildren();
    this.readout.replaceChildren(
      `row ${row}, col ${column} `,
      html("b", {}, picture.textAt(row, column)),
      ` ${this.host.noteAt(row, column)}`,
    );
  }

  #savePng() {
    const { canvas, columns, rows, aspect, scales } = this.stage;
    const factor = Math.ceil(SMALLEST_PNG / Math.max(columns, rows * aspect));
    const [width, height] = [columns * factor, Math.round(rows * aspect * factor)];
    const context = html("canvas", { width, height }).getContext("2d");
    context.imageSmoothingEnabled = false;
    context.drawImage(canvas, 0, 0, width, height);
    const size = Math.max(width, height) / 36;
    if (scales[1].step) {
      const { pixels, text } = scaleBar(columns / 4, scales[1]);
      drawScaleBar(context, pixels * factor, text, size);
    }
    if (this.#picture.shifts) context.drawImage(this.key, width - 4 * size, height - 4 * size, 3 * size, 3 * size);
    const name = `${this.host.fileName(this.#shown)}.png`;
    context.canvas.toBlob((blob) => download(name, blob));
  }
}

// White on a black plate in the lower left corner, so that it shows on any picture. `size` is that of its text.
function drawScaleBar(context, length, text, size) {
  const { height } = context.canvas;
  context.font = `600 ${size}px sans-serif`;
  context.fillStyle = "black";
  context.fillRect(size / 2, height - 2.75 * size, Math.max(length, context.measureText(text).width) + size, 2.25 * size);
  context.fillStyle = "white";
  context.fillRect(size, height - 1.25 * size, length, size / 4);
  context.fillText(text, size, height - 1.6 * size);
}

function colourWheel() {
  const title = "Hue is the direction of the beam's shift on the scan's axes, without descan, and brightness its length";
  const canvas = html("canvas", { class: "qem-key", title, hidden: "" });
  const pixels = Uint32Array.from({ length: WHEEL ** 2 }, (_, at) => {
    const [down, across] = [Math.floor(at / WHEEL), at % WHEEL].map((index) => (2 * index + 1) / WHEEL - 1);
    const length = Math.hypot(down, across);
    return length > 1 ? 0 : wheelColour(down, across, length);
  });
  putPixels(canvas, pixels, WHEEL);
  return canvas;
}
