// The table of formats on a Quantize node.
import { button, element, sizeText } from "./text.js";

function isChosen(row, format) {
  return format === "recommended" ? row.recommended : row.format === format;
}

function formatRow(row, advice, actions) {
  const value = row.recommended ? "recommended" : row.format;
  const chosen = isChosen(row, advice.format);
  const name = value ? button("choose", row.label, () => {}) : row.label;
  if (value) name.ariaPressed = String(chosen);
  const tag = row.present ? " your file" : row.gguf ? " GGUF" : null;
  const made = element(
    value ? `tr.choice${chosen ? ".chosen" : ""}` : "tr",
    element("td.name", name, row.recommended ? " ★" : null, tag && element("small.quiet", tag)),
    element("td.number", sizeText(row.bytes)),
    element(row.speed === "fails" ? "td.bad" : "td", row.speed),
    element("td", row.quality),
    element(row.fits ? "td" : "td.bad", row.place),
  );
  made.title = `${row.bytes.toLocaleString("en")} bytes`;
  if (value) made.onclick = () => actions.chooseFormat(value);
  return made;
}

function drawRecommendation({ answer: { recommendation }, format }, actions) {
  if (!recommendation) {
    const isOverruled = !["recommended", "auto"].includes(format);
    const follow = button("use", "Follow them", () => actions.chooseFormat("recommended"));
    if (isOverruled) return element("p.note", `${format} takes the place of the formats of the like file, the recipe or the bits. `, follow);
    return element("p.note", "The like file, the recipe or the bits decide the formats. A click on a row overrules them.");
  }
  const use = format === "recommended" ? null : button("use", "Use it", () => actions.chooseFormat("recommended"));
  const text = [recommendation.reason, ...recommendation.doubts.graph].join(" ");
  return element("p.note", element("strong", "★ Recommended: "), text, " ", use);
}

function footnotes({ answer, isCalibrated }) {
  return [
    answer.machine,
    answer.is_checked ? "Speeds are against 16 bits." : "Speeds are against 16 bits, as ComfyUI claims them.",
    answer.lacks_gguf_pack && answer.rows.some((row) => row.gguf) && "GGUF needs the node pack ComfyUI-GGUF, which is missing.",
    isCalibrated && "The calibration may change the sizes a little.",
  ].filter(Boolean).join(" ");
}

export function drawAdvice(advice, actions) {
  const { answer } = advice;
  if (answer.error) return element("div.panel", element(answer.isHint ? "p.note" : "p.note.warning", answer.error));
  const titles = [["th", "Format"], ["th.number", "Size"], ["th", "Speed"], ["th", "Typical quality"], ["th", "Lies"]];
  const head = element("tr", ...titles.map(([kind, title]) => element(kind, title)));
  const rows = answer.rows.filter((row) => advice.showsAll || row.near || isChosen(row, advice.format));
  const hidden = answer.rows.length - rows.length;
  const more = hidden || advice.showsAll ? button("more", hidden ? `${hidden} more formats` : "Fewer formats", advice.toggleAll) : null;
  const check = advice.checkGpu && button("check", answer.is_checked ? "Check my GPU again" : "Check my GPU", advice.checkGpu);
  if (check) Object.assign(check, { disabled: advice.isChecking, title: "Time each format on your GPU, for some seconds." });
  const save = button("use", "Add Save Model", () => actions.addSave());
  return element(
    advice.isStale ? "div.panel.advice.stale" : "div.panel.advice",
    advice.isSaved ? null : element("p.note.warning", "This node only plans. To write the file: ", save),
    drawRecommendation(advice, actions),
    element("table", head, ...rows.map((row) => formatRow(row, advice, actions))),
    element("header", more, check || null, advice.isChecking ? element("span.quiet", "Checking…") : null),
    advice.checkError ? element("p.note.warning", `The check stopped: ${advice.checkError}`) : null,
    element("p.quiet", footnotes(advice)),
  );
}
