// The list of layers, worst first. Only the rows that are asked for are drawn.
import { button, counted, element, percent, printable, sizeText } from "./text.js";

const FIRST_ROWS = 10;
const MORE_ROWS = 100;
const COLUMNS = { name: "Layer", format: "Format", bytes: "Size", error: "Error" };
const DESCENDING = ["bytes", "error"];

function layerRow(layer, keeping) {
  const name = element("td.name", layer.name);
  name.title = printable([layer.shape.join(" × "), layer.reason].filter(Boolean).join(" · "));
  const figures = [sizeText(layer.bytes), percent(layer.error)].map((text) => element("td.number", text));
  const row = element("tr", name, element("td", layer.format), ...figures);
  if (keeping) {
    const keep = button("keep", "keep", () => {
      keeping.add(layer.name);
      mark();
    });
    const mark = () => keeping.has(layer.name) && Object.assign(keep, { disabled: true, textContent: "kept" });
    keep.title = "Add to the keep list of the quantize node, then queue again";
    mark();
    row.append(element("td.number", layer.converted ? keep : null));
  }
  return row;
}

/** `keeping`, if given, has `has(name)` and `add(name)`. Gives the section, and a way to filter. */
export function drawTable(layers, keeping) {
  const filter = Object.assign(element("input"), { type: "search", placeholder: "Filter" });
  const body = element("tbody");
  const count = element("span");
  const more = button("more", "Show more", () => draw(shown + MORE_ROWS));
  const heads = Object.entries(COLUMNS).map(([key, label]) => {
    return element(DESCENDING.includes(key) ? "th.number" : "th", button("sort", label, () => sort(key)));
  });
  const sorted = [...layers];
  let [order, descending, shown] = [null, false, FIRST_ROWS];

  function sort(key) {
    descending = key === order ? !descending : DESCENDING.includes(key);
    order = key;
    const sign = descending ? -1 : 1;
    const valueOf = (layer) => layer[key] ?? sign * Infinity; // What has none comes last.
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
    body.replaceChildren(...matching.slice(0, rows).map((layer) => layerRow(layer, keeping)));
    count.textContent = `${body.children.length} of ${counted(matching.length, "tensor")}`;
    more.hidden = matching.length <= rows;
  }

  filter.ariaLabel = "Filter the layers";
  filter.oninput = () => draw(FIRST_ROWS);
  sort(layers.some((layer) => layer.error != null) ? "error" : "bytes");
  const section = element(
    "section.layers",
    element("header", element("h2", "Layers"), filter),
    element("table", element("thead", element("tr", ...heads, keeping && element("th"))), body),
    element("footer", count, more),
  );
  function find(name) {
    filter.value = name;
    draw(FIRST_ROWS);
  }
  return { section, find };
}
