// Numbers and lengths as people read them.

const SIGNS = { angstrom: "Å", "1/angstrom": "Å⁻¹" };

export const significant = (value, digits) => Number(value.toPrecision(digits));

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Counts are shown whole.
export const valueText = (value) =>
  typeof value === "bigint" || Number.isSafeInteger(value)
    ? value.toLocaleString("en")
    : String(significant(value, 6));

export function lengthText(length, unit) {
  if (unit === "angstrom" && length >= 1e4) return lengthText(length / 1e4, "µm");
  if (unit === "angstrom" && length >= 10) return lengthText(length / 10, "nm");
  return `${significant(length, 3)} ${SIGNS[unit] ?? unit ?? "px"}`;
}

// Python writes the scan's measures for a terminal.
export function factText(label, value) {
  if (!/^((scan|detector)( step)?|dwell time)$/.test(label)) return value;
  return value
    .replace(/^(\d+)x/, "$1 × ")
    .replace(/(1\/)?angstrom$/, (unit) => SIGNS[unit])
    .replace(/ us$/, " µs");
}

// A round length of at most `most` pixels of the data, along a row.
export function scaleBar(most, { step, unit }) {
  const room = step ? most * step : Math.max(most, 1);
  const decade = 10 ** Math.floor(Math.log10(room));
  const length = decade * ([5, 2].find((factor) => factor * decade <= room) ?? 1);
  return { pixels: length / (step ?? 1), text: lengthText(length, unit) };
}
