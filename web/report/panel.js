// Draws a report's JSON. The same code runs on a node and in an HTML file.
import { drawAdvice } from "./advice.js";
import { drawBatch } from "./batch.js";
import { drawCandidates } from "./chart.js";
import { drawFit } from "./fit.js";
import { drawMap } from "./map.js";
import { drawOutcome } from "./outcome.js";
import { STYLE } from "./style.js";
import { summaryOf } from "./summary.js";
import { drawTable } from "./table.js";
import { element } from "./text.js";

const MOST_NOTES = 20;
const DETAILS_KEY = "weightpress.details";

/** Returns the host's shadow root, in which our style applies and the page's does not. */
export function adoptStyle(host) {
  const root = host.shadowRoot ?? host.attachShadow({ mode: "open" });
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(STYLE);
  root.adoptedStyleSheets = [sheet];
  return root;
}

function show(host, content) {
  adoptStyle(host).replaceChildren(content);
}

function drawNotes(notes) {
  const shown = [...notes].sort((a, b) => b.warning - a.warning).slice(0, MOST_NOTES);
  const rest = notes.length - shown.length;
  return element(
    "div.notes",
    ...shown.map(({ warning, cause, remedy }) => {
      return element(warning ? "p.note.warning" : "p.note", cause, remedy ? element(warning ? "b" : "span.remedy", remedy) : null);
    }),
    rest ? element("p.quiet", `and ${rest} more`) : null,
  );
}

/** On a node the details are folded away, unless the user left the last ones open. */
function drawDetails(isOnNode, ...parts) {
  const details = element("details", element("summary", "Details and layers"), element("div.folded", ...parts));
  details.open = !isOnNode || sessionStorage.getItem(DETAILS_KEY) === "true";
  if (isOnNode) details.ontoggle = () => sessionStorage.setItem(DETAILS_KEY, details.open);
  return details;
}

export function showText(host, text) {
  show(host, element("div.panel.plain", element("div", ...text.split("\n").map((line) => element("div", line)))));
}

/** Marks what the host shows as old, for the given reason. With no reason, it removes the mark. */
export function markOld(host, reason) {
  host.shadowRoot.querySelector(".old")?.remove();
  if (!reason) return;
  const notice = element("p.old", element("b", "Old result: "), reason);
  notice.role = "status";
  host.shadowRoot.prepend(notice);
}

/** Shows the message that stopped the last run, above all else. With none, it removes that. */
export function markError(host, message) {
  host.shadowRoot.querySelector(".error")?.remove();
  if (!message) return;
  const notice = element("p.error", element("b", "The run stopped: "), message);
  notice.role = "alert";
  host.shadowRoot.prepend(notice);
}

export function showAdvice(host, advice, actions) {
  show(host, drawAdvice(advice, actions));
}

/** Draws a report in `host`, and returns the `setKeeping` function of its table of layers, if any. */
export function showReport(host, data, actions) {
  if (data.kind === "fit") {
    show(host, element("div.panel", element("h1", `${data.input ?? "A workflow"}, for ${data.machine}`), ...drawFit(data)));
    return undefined;
  }
  const { title, subtitle, figures, facts, layers, candidates, outputs } = summaryOf(data);
  const table = layers && drawTable(layers);
  const tiles = figures.filter(Boolean).map(([label, value, note]) => {
    return element("div.figure", element("small", label), element("b", value), element("small", note));
  });
  const lines = facts.flatMap(([label, text]) => (text ? [element("dt", label), element("dd", text)] : []));
  const factList = lines.length ? element("dl", ...lines) : null;
  const map = table && drawMap(layers, table.find, data.typical_errors, data.calibrated_runs != null);
  const panel = element(
    "div.panel",
    drawOutcome(data, actions, actions && table?.keepAll),
    element("div", element("h1", title), element("p.quiet", subtitle.filter(Boolean).join(" · "))),
    element("div.figures", ...tiles),
    data.notes?.length ? drawNotes(data.notes) : null,
    table ? drawDetails(Boolean(actions), factList, map, table.section) : factList,
    ...(candidates ? drawCandidates(candidates, data, actions) : []),
    ...(outputs ? drawBatch(outputs) : []),
  );
  show(host, panel);
  return table?.setKeeping;
}
