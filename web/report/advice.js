// The table of formats on a Quantize node.
import { button, element, percent, sizeText } from "./text.js";

function mark(isSo) {
  if (isSo == null) return element("td.quiet", "?");
  return isSo ? element("td.yes", "yes") : element("td.quiet", "no");
}

function formatRow(row, advice, actions) {
  const { recommendation } = advice.answer;
  const isRecommended = row.format === recommendation?.format;
  const isChosen = row.format === advice.format || (isRecommended && advice.format === "recommended");
  const choose = button("choose", row.format, () => {});
  choose.ariaPressed = String(isChosen);
  const made = element(
    isChosen ? "tr.choice.chosen" : "tr.choice",
    element("td.name", choose, isRecommended ? " ★" : null, row.gguf ? element("small.quiet", " GGUF") : null),
    element("td.number", sizeText(row.bytes)),
    mark(row.fits),
    mark(row.native),
    element("td.number", percent(row.typical_error, 1)),
  );
  made.title = `${row.bytes.toLocaleString("en")} bytes`;
  made.onclick = () => actions.chooseFormat(row.format);
  return made;
}

function drawRecommendation({ answer, format }, actions) {
  if (!answer.recommendation) return element("p.note", "The like file or the recipe decides the formats.");
  const use = format === "recommended" ? null : button("use", "Use it", () => actions.chooseFormat("recommended"));
  return element("p.note", element("strong", "★ Recommended: "), answer.recommendation.reason, " ", use);
}

function footnotes({ answer, isCalibrated }) {
  return [
    answer.gpu ? `For ${answer.gpu}${answer.memory ? `, ${Math.round(answer.memory / 2 ** 30)} GB` : ""}.` : "No GPU was found: name one in gpu.",
    "Native formats also save time. The error is that of a test model's output, and lower is better.",
    answer.lacks_gguf_pack && answer.rows.some((row) => row.gguf) && "GGUF needs the node pack ComfyUI-GGUF, which is missing.",
    isCalibrated && "The calibration adds a few kB.",
  ].filter(Boolean).join(" ");
}

export function drawAdvice(advice, actions) {
  const { answer } = advice;
  if (answer.error) return element("div.panel", element("p.note.warning", answer.error));
  const titles = [["th", "Format"], ["th.number", "Size"], ["th", "Fits"], ["th", "Native"], ["th.number", "Error"]];
  const head = element("tr", ...titles.map(([kind, title]) => element(kind, title)));
  const save = button("use", "Add Save Safetensors", actions.addSave);
  return element(
    advice.isStale ? "div.panel.advice.stale" : "div.panel.advice",
    advice.isSaved ? null : element("p.note.warning", "This node only plans. To write the file: ", save),
    drawRecommendation(advice, actions),
    element("table", head, ...answer.rows.map((row) => formatRow(row, advice, actions))),
    element("p.quiet", footnotes(advice)),
  );
}
