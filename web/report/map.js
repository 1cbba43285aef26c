// The map: a row for each kind of layer and a column for each block.
import { timesUsual } from "./outcome.js";
import { button, element, percent, printable, sizeText } from "./text.js";

// These limits keep any model quick to draw. Beyond them, a cell stands for several tensors, or
// the smallest groups are left out.
const MOST_STACKS = 6;
const MOST_KINDS = 32;
const MOST_COLUMNS = 64;
const FORMAT_COLOURS = {
  fp8: "#3d8bd9", "fp8-e5m2": "#7a6fdb", int8: "#2aa7a0", "int8-convrot": "#43a567",
  mxfp8: "#58b9e0", nvfp4: "#e8943a", w4a8: "#d9689f", w4a4: "#dc5a4d", w6a8: "#bdb13b",
  w3a8: "#a8473f", w5a8: "#b583d6",
  Q8: "#43a567", Q6: "#bdb13b", Q5: "#b583d6", Q4: "#d9689f", Q3: "#dc5a4d", Q2: "#a8473f",
};
const UNQUANTIZED = "var(--kept)";

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/** The `most` largest groups, in the order of their names. */
function largest(groups, most) {
  const sized = [...groups].map(([name, places]) => {
    return { name, places, bytes: places.reduce((sum, place) => sum + place.layer.bytes, 0) };
  });
  const kept = sized.sort((a, b) => b.bytes - a.bytes).slice(0, most);
  return kept.sort((a, b) => (a.name < b.name ? -1 : 1));
}

function stacksOf(layers) {
  const places = [];
  for (const layer of layers) {
    const match = /^(.*?)\.(\d{1,9})\.(.+)$/s.exec(layer.name);
    const inSequential = match?.[3] === "weight" && !/(blocks|layers)$/.test(match[1]);
    if (match && !inSequential && layer.shape.length > 1) {
      const kind = match[3].replace(/\.?weight$/, "") || "weight";
      places.push({ stack: match[1], block: Number(match[2]), kind, layer });
    }
  }
  return largest(grouped(places, (place) => place.stack), MOST_STACKS).map(({ name, places }) => {
    let kinds = grouped(places, (place) => place.kind);
    if (kinds.size > MOST_KINDS) kinds = grouped(places, ({ kind }) => kind.replace(/\b\d+\b/g, "*"));
    const blocks = [...new Set(places.map((place) => place.block))].sort((a, b) => a - b);
    const each = Math.ceil(blocks.length / MOST_COLUMNS);
    const columns = new Map(blocks.map((block, at) => [block, Math.floor(at / each)]));
    const rows = largest(kinds, MOST_KINDS).map(({ name, places }) => {
      return { name, cells: grouped(places, (place) => columns.get(place.block)) };
    });
    return { name, blocks, width: Math.ceil(blocks.length / each), rows };
  });
}

function formatColour(format) {
  if (/^(bf|fp|f|i|u)(16|32|64)$/.test(format)) return UNQUANTIZED;
  const base = format.startsWith("gguf ") ? format.slice(5, 7) : format.split(" ")[0];
  return Object.hasOwn(FORMAT_COLOURS, base) ? FORMAT_COLOURS[base] : "#a5794f";
}

/** `share` is from 0 to 1. The lower half is blue, so that only the top of the scale stands out. */
function errorColour(share) {
  if (share == null) return UNQUANTIZED;
  const heat = Math.min(Math.max(2.5 * (share - 0.55), 0), 1);
  return `hsl(${205 - 195 * heat ** 0.6} ${55 + 20 * heat}% ${68 - 28 * Math.min(share, 0.5)}%)`;
}

/**
 * Where a layer's error lies on the scale, where the scale ends, and that end's label.
 * The middle is what is usual for the layer's format. A calibration raises the weights' error on purpose, so it has a
 * wider scale. A comparison has no usual errors, so it stays blue, up to its worst layer.
 */
function errorScale(worst, typicalErrors, isCalibrated) {
  if (!typicalErrors) {
    return { shareOf: ({ error }) => (error == null ? null : error / worst / 2), end: 0.5, top: percent(worst) };
  }
  const top = isCalibrated ? 4 : 2;
  const shareOf = (layer) => (layer.error == null ? null : (timesUsual(layer, typicalErrors) ?? 0) / top);
  return { shareOf, end: 1, top: `${top} × the usual error` };
}

function swatch(colour, label) {
  const box = element("i");
  box.style.background = colour;
  return element("span.swatch", box, label);
}

function formatLegend(layers) {
  const total = layers.reduce((sum, layer) => sum + layer.bytes, 0) || 1;
  const formats = grouped(layers.map((layer) => ({ layer })), ({ layer }) => layer.format);
  return largest(formats, 10).map(({ name, bytes }) => {
    return swatch(formatColour(name), `${name} ${percent(bytes / total, 0)}`);
  });
}

function errorLegend({ end, top }) {
  const stops = [0, 0.25, 0.5, 0.75, 1].map((share) => errorColour(share * end));
  const ramp = element("i.ramp");
  ramp.style.background = `linear-gradient(to right, ${stops})`;
  return [element("span.swatch", "0", ramp, top), swatch(UNQUANTIZED, "unchanged")];
}

function details(layer, others) {
  const change = layer.source_format && layer.source_format !== layer.format;
  const parts = [
    (change ? `${layer.source_format} → ` : "") + layer.format,
    layer.shape.join(" × "),
    sizeText(layer.bytes),
    layer.error != null && `error ${percent(layer.error)}`,
    layer.reason,
    others > 0 && `and ${others} more with no more error`,
  ];
  return [element("b", layer.name), element("span", parts.filter(Boolean).join(" · "))];
}

function drawStack(stack, cells) {
  const grid = element("div.grid");
  grid.style.setProperty("--columns", stack.width);
  for (const [at, row] of stack.rows.entries()) {
    const label = Object.assign(element("span.kind", row.name), { title: printable(row.name) });
    label.style.gridArea = `${at + 1} / 1`;
    grid.append(label);
    for (const [column, places] of row.cells) {
      const { layer } = places.reduce((a, b) => ((b.layer.error ?? -1) > (a.layer.error ?? -1) ? b : a));
      const cell = grid.appendChild(element("i.cell"));
      cell.style.gridArea = `${at + 1} / ${column + 2}`;
      cells.set(cell, { layer, others: places.length - 1 });
    }
  }
  const range = [...new Set([stack.blocks[0], stack.blocks.at(-1)])].join("–");
  return [element("h3", `${stack.name} ${range}`), grid];
}

/** `pick` is called with the name of a layer that is clicked. */
export function drawMap(layers, pick, typicalErrors, isCalibrated) {
  const cells = new Map();
  const stacks = stacksOf(layers).flatMap((stack) => drawStack(stack, cells));
  if (!cells.size) return null;
  const worst = layers.reduce((most, layer) => Math.max(most, layer.error ?? 0), 0);
  const scale = errorScale(worst, typicalErrors, isCalibrated);
  const legend = element("div.legend");
  const hover = element("div.hover");
  const modes = (worst ? ["error", "format"] : ["format"]).map((mode) => {
    return button("mode", mode, () => colour(mode));
  });

  function colour(mode) {
    for (const [cell, { layer }] of cells) {
      cell.style.background = mode === "error" ? errorColour(scale.shareOf(layer)) : formatColour(layer.format);
    }
    for (const one of modes) one.ariaPressed = String(one.textContent === mode);
    legend.replaceChildren(...(mode === "error" ? errorLegend(scale) : formatLegend(layers)));
  }

  const map = element("section.map", element("header", element("h2", "Blocks"), ...modes), legend);
  map.append(...stacks, hover);
  map.onpointerover = map.onpointerleave = ({ target }) => {
    const cell = cells.get(target);
    const hint = element("span", "Point at a cell for its details; click to find it below.");
    hover.replaceChildren(...(cell ? details(cell.layer, cell.others) : [hint]));
  };
  map.onclick = ({ target }) => cells.has(target) && pick(cells.get(target).layer.name);
  map.onpointerleave({});
  colour(modes[0].textContent);
  return map;
}
