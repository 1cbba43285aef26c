// The table of layers, largest error first. It draws a few rows, and more on request.
import { button, counted, element, percent, printable, sizeText } from "./text.js";

const FIRST_ROWS = 10;
const MORE_ROWS = 100;
const COLUMNS = { name: "Layer", format: "Format", bytes: "Size", error: "Change" };
const DESCENDING = ["bytes", "error"];

function layerRow(layer) {
  const name = element("td.name", layer.name);
  name.title = printable([layer.shape.join(" × "), layer.reason].filter(Boolean).join(" · "));
  const figures = [sizeText(layer.bytes), percent(layer.error)].map((text) => element("td.number", text));
  return element("tr", name, element("td", layer.format), ...figures);
}

/**
 * Returns the table's `section` element, a function to `find` a layer, and `setKeeping`, which adds
 * or updates the keep buttons. The argument of `setKeeping` has `has(name, allNames)`,
 * `add(name, allNames)` and optionally an `obstacle`, which says why no layer can be kept.
 */
export function drawTable(layers) {
  const filter = Object.assign(element("input"), { type: "search", placeholder: "Filter" });
  const body = element("tbody");
  const count = element("span");
  const more = button("more", "Show more", () => draw(shown + MORE_ROWS));
  const heads = Object.entries(COLUMNS).map(([key, label]) => {
    return element(DESCENDING.includes(key) ? "th.number" : "th", button("sort", label, () => sort(key)));
  });
  const headRow = element("tr", ...heads);
  const obstacle = Object.assign(element("p.note.obstacle"), { hidden: true });
  const keepButtons = new Map();
  const sorted = [...layers];
  let [order, descending, shown] = [null, false, FIRST_ROWS];
  let keeping, allNames;

  function drawRow(layer) {
    const row = layerRow(layer);
    if (!keeping) return row;
    const cell = row.appendChild(element("td.number"));
    if (layer.converted) {
      keepButtons.set(layer.name, cell.appendChild(button("keep", "keep", () => keeping.add(layer.name, allNames))));
    }
    return row;
  }

  function markKept() {
    for (const [name, keep] of keepButtons) {
      const kept = keeping.has(name, allNames);
      keep.textContent = kept ? "kept" : "keep";
      keep.disabled = kept || Boolean(keeping.obstacle);
      keep.title = keep.disabled ? "" : "Add to the keep list of the quantize node, then run again";
    }
  }

  function setKeeping(current) {
    if (!layers.some((layer) => layer.converted)) return;
    const isFirst = !keeping;
    keeping = current;
    obstacle.hidden = !keeping.obstacle;
    obstacle.textContent = keeping.obstacle ? printable(`The keep buttons are off: ${keeping.obstacle}`) : "";
    if (isFirst) {
      allNames = new Set(layers.map((layer) => layer.name));
      headRow.append(element("th"));
      draw(shown);
    } else {
      markKept();
    }
  }

  function sort(key) {
    descending = key === order ? !descending : DESCENDING.includes(key);
    order = key;
    const sign = descending ? -1 : 1;
    const valueOf = (layer) => layer[key] ?? sign * Infinity; // Layers with no value come last.
    sorted.sort((a, b) => sign * ((valueOf(a) > valueOf(b)) - (valueOf(a) < valueOf(b))));
    Object.keys(COLUMNS).forEach((column, at) => {
      heads[at].ariaSort = column !== key ? null : descending ? "descending" : "ascending";
    });
    draw(shown);
  }

  function draw(rows) {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matching = !words.length ? sorted : sorted.filter((layer) => {
      const text = `${layer.name} ${layer.format} ${layer.reason ?? ""}`.toLowerCase();
      return words.every((word) => text.includes(word));
    });
    shown = rows;
    keepButtons.clear();
    body.replaceChildren(...matching.slice(0, rows).map(drawRow));
    markKept();
    count.textContent = `${body.children.length} of ${counted(matching.length, "tensor")}`;
    more.hidden = matching.length <= rows;
  }

  filter.ariaLabel = "Filter the layers";
  filter.oninput = () => draw(FIRST_ROWS);
  sort(layers.some((layer) => layer.error != null) ? "error" : "bytes");
  const section = element(
    "section.layers",
    element("header", element("h2", "Layers"), filter),
    obstacle,
    element("table", element("thead", headRow), body),
    element("footer", count, more),
  );
  function find(name) {
    filter.value = name;
    draw(FIRST_ROWS);
  }
  function keepAll(names) {
    if (keeping?.obstacle) section.closest("details").open = true; // It says there why they cannot be kept.
    for (const name of names) keeping?.add(name, allNames);
  }
  return { section, find, keepAll, setKeeping };
}
