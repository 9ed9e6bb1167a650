// Making elements and controls. Strings always become text, never markup.

const ICONS = {
  previous: "M10 3 5 8l5 5",
  next: "m6 3 5 5-5 5",
  close: "m4 4 8 8m0-8-8 8",
  plus: "M8 3v10M3 8h10",
  minus: "M3 8h10",
  fit: "M2.5 6V2.5H6m4 0h3.5V6m0 4v3.5H10m-4 0H2.5V10",
  save: "M8 2v8M4.5 7 8 10.5 11.5 7M3 13.5h10",
  code: "M5.5 4 2 8l3.5 4m5-8L14 8l-3.5 4",
  facts: "M8 14.5a6.5 6.5 0 1 0 0-13 6.5 6.5 0 0 0 0 13zM8 7.5v4M8 4.8v.2",
  theme: "M13.5 9.5a6 6 0 1 1-7-7 5 5 0 0 0 7 7z",
};

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const box = (name, ...children) => html("div", { class: name }, ...children);

// Splits a message into text and flags. Flags are set as code, so that no line ends within one.
export const withCodeFlags = (text) =>
  text.split(/(?<= )(--[a-z-]+)/).map((part, at) => (at % 2 ? html("code", {}, part) : part));

export function button(title, onclick, { icon, text } = {}) {
  const picture = icon && svg("svg", { viewBox: "0 0 16 16", class: "qem-icon" }, svg("path", { d: ICONS[icon] }));
  const label = text ? {} : { "aria-label": title };
  return html("button", { type: "button", title, onclick, ...label }, ...[picture, text].filter(Boolean));
}

export const press = (element, isPressed) => element.setAttribute("aria-pressed", isPressed);

// Buttons of which one is chosen. `options` maps each value to its text and its tooltip.
export function segments(label, options, choose) {
  const buttons = Object.entries(options).map(([value, [text, title]]) =>
    Object.assign(
      button(title, () => choose(value), { text }),
      { value },
    ),
  );
  return {
    element: html("div", { class: "qem-segments", role: "group", "aria-label": label }, ...buttons),
    show: (chosen) => buttons.forEach((each) => press(each, each.value === chosen)),
    disable: (values) => buttons.forEach((each) => (each.disabled = values.includes(each.value))),
  };
}

export function menu(label, options, choose) {
  const items = Object.entries(options).map(([value, text]) => html("option", { value }, text));
  const onchange = ({ target }) => choose(target.value);
  return html("select", { "aria-label": label, title: label, onchange }, ...items);
}

// A field for a number, hidden until it has a value. Text that is no number is replaced by the last value.
export function numberField(label, text, change) {
  let shown;
  let isTyping = false;
  const commit = () => {
    if (!isTyping) return;
    isTyping = false;
    const value = input.valueAsNumber;
    input.value = shown;
    if (Number.isFinite(value)) change(value);
  };
  const listeners = { oninput: () => (isTyping = true), onchange: commit, onblur: commit };
  const input = html("input", { type: "number", step: "any", "aria-label": label, title: label, ...listeners });
  const element = html("label", { class: "qem-field", hidden: "" }, text, input);
  return {
    element,
    show(value) {
      element.hidden = value === undefined;
      if (value !== shown && !isTyping) {
        input.value = value ?? "";
        if (input.matches(":focus")) input.select(); // as Tab left it, so that typing replaces the number
      }
      input.style.minWidth = `${String(value).length + 1}ch`; // a number that is cut off reads as another
      shown = value;
    },
  };
}

// Calls `begin` with a press, and what that returns with every move until the release.
export function onDrag(element, begin) {
  element.addEventListener("pointerdown", (event) => {
    const move = begin(event);
    if (!move) return;
    event.preventDefault();
    element.setPointerCapture(event.pointerId);
    element.addEventListener("pointermove", move);
    element.addEventListener("lostpointercapture", () => element.removeEventListener("pointermove", move), {
      once: true,
    });
  });
}

export function download(name, blob) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
