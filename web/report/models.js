// The table of all models. Those with problems come first, and then those that could save most.
import { button, counted, element, sizeText } from "./text.js";

const ROWS = 200;

function repairCell(model, repair) {
  const cell = element("td.words");
  if (!model.can_repair) return cell;
  const start = button("use", "Repair", async () => {
    cell.replaceChildren("Repairing…");
    try {
      cell.replaceChildren(element("p", await repair(model.name)));
    } catch (error) {
      cell.replaceChildren(element("p.bad", error.message), start);
    }
  });
  start.title = "Writes a repaired copy. The file itself stays.";
  cell.append(start);
  return cell;
}

function modelRow(model, repair) {
  return element(
    "tr",
    element("td.words", model.name),
    element("td.number", model.bytes == null ? "" : sizeText(model.bytes)),
    element("td.words", model.what),
    element("td.words", ...model.problems.map((text) => element("p.bad", text))),
    element("td.words", model.saving, model.saving_how && element("p.quiet", model.saving_how)),
    repairCell(model, repair),
  );
}

/** `repair(name)` resolves to a sentence about the result. */
export function drawModels({ summary, models }, repair) {
  const rank = (model) => Math.sign(model.problems.length) + Number(model.can_repair);
  const sorted = [...models].sort((a, b) => rank(b) - rank(a) || b.saving_bytes - a.saving_bytes);
  const rows = new Map(); // A row is made once, so that it keeps the result of its repair.
  const filter = Object.assign(element("input"), { type: "search", placeholder: "Filter", ariaLabel: "Filter the models" });
  const [body, count] = [element("tbody"), element("span")];
  const more = button("more", "Show more", () => draw(body.children.length + ROWS));

  function draw(most) {
    const words = filter.value.toLowerCase().split(/\s+/);
    const matching = sorted.filter((model) => words.every((word) => `${model.name} ${model.what}`.toLowerCase().includes(word)));
    const shown = matching.slice(0, most);
    for (const model of shown) if (!rows.has(model)) rows.set(model, modelRow(model, repair));
    body.replaceChildren(...shown.map((model) => rows.get(model)));
    count.textContent = `${shown.length} of ${counted(matching.length, "model")}`;
    more.hidden = matching.length <= most;
  }

  filter.oninput = () => draw(ROWS);
  draw(ROWS);
  const titles = ["File", "Size", "Is", "Problems", "Could save", ""];
  const head = element("tr", ...titles.map((title) => element(title === "Size" ? "th.number" : "th", title)));
  return [element("footer", element("p", summary), filter), element("table.models", element("thead", head), body), element("footer", count, more)];
}
