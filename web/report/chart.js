// A measurement's pictures, its chart of error against size, and the table of its candidates.
import { button, counted, element, percent, printable, sizeText } from "./text.js";

const [CHART_WIDTH, CHART_HEIGHT] = [480, 240];
const MARGIN = { left: 52, right: 24, top: 16, bottom: 36 };
const LONGEST_LABEL = 24;
const TICKS = [0, 0.25, 0.5, 0.75, 1];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** The two ends of the size axis. It does not start at zero, because the sizes may lie close. */
function sizeRange(points) {
  const sizes = points.map((point) => point.bytes);
  const [least, most] = [Math.min(...sizes), Math.max(...sizes)];
  const space = Math.max((most - least) / 10, most / 50);
  return [Math.max(least - space, 0), most + space];
}

/** The length of the words that all these names start with, such as their model's name. */
function sharedStart(names) {
  let length = 0;
  while (length < names[0].length && names.every((name) => name[length] === names[0][length])) length++;
  return names.length > 1 ? names[0].lastIndexOf("_", length - 1) + 1 : 0;
}

export function drawChart(candidates, label) {
  const points = candidates.filter((candidate) => candidate.error != null);
  if (!points.length) return null;
  const [least, most] = sizeRange(points);
  const highest = 1.1 * Math.max(...points.map((point) => point.error)) || 0.01;
  const [right, bottom] = [CHART_WIDTH - MARGIN.right, CHART_HEIGHT - MARGIN.bottom];
  const x = (bytes) => MARGIN.left + ((bytes - least) / (most - least)) * (right - MARGIN.left);
  const y = (error) => bottom - (error / highest) * (bottom - MARGIN.top);

  const axes = TICKS.flatMap((share) => {
    const [error, bytes] = [share * highest, least + share * (most - least)];
    return [
      shape("line", { x1: MARGIN.left, x2: right, y1: y(error), y2: y(error) }),
      shape("text", { x: MARGIN.left - 6, y: y(error) + 3, "text-anchor": "end" }, percent(error, 1)),
      shape("text", { x: x(bytes), y: bottom + 24, "text-anchor": "middle" }, sizeText(Math.round(bytes))),
    ];
  });
  const best = points.filter((point) => point.best).sort((a, b) => a.bytes - b.bytes);
  const front = shape("polyline", { points: best.map((one) => `${x(one.bytes)},${y(one.error)}`).join(" ") });
  const dots = points.map((point) => {
    const [cx, cy] = [x(point.bytes), y(point.error)];
    return shape(
      "g", { class: point.best ? "point best" : "point" },
      shape("title", {}, printable(`${point.name}: ${percent(point.error)}, ${sizeText(point.bytes)}`)),
      shape("circle", { cx, cy, r: 9 }),
      shape("text", { x: cx, y: cy + 3.5, "text-anchor": "middle" }, point.number),
    );
  });
  const shared = sharedStart(points.map((point) => point.name));
  const labels = points.map(({ bytes, error, name }) => {
    const side = x(bytes) > CHART_WIDTH / 2 ? -1 : 1;
    const place = { x: x(bytes) + 13 * side, y: y(error) + 3.5, "text-anchor": side < 0 ? "end" : "start" };
    return shape("text", place, printable(name.slice(shared).replace(/\.(safetensors|gguf)$/, "").slice(-LONGEST_LABEL)));
  });
  const frame = { class: "chart", viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`, role: "img", "aria-label": label };
  const legend = element("p.quiet", "Filled points are the best trade-offs: nothing of about their size, or smaller, has less error.");
  return element("section", element("h2", label), shape("svg", frame, ...axes, front, ...dots, ...labels), legend);
}

const errorText = (error) => (error == null ? "NaN" : percent(error));

function candidateRow(candidate, isFinished, actions) {
  const { calibrated_runs: runs, seconds_per_step: seconds } = candidate;
  return element(
    candidate.best ? "tr.best" : "tr",
    element("td.number", candidate.number),
    element("td.name", candidate.name),
    isFinished ? element("td.number", errorText(candidate.finished_error)) : null,
    element("td.number", errorText(candidate.error)),
    element("td.number", sizeText(candidate.bytes)),
    element("td.number", seconds == null ? "" : `${seconds.toPrecision(3)} s`),
    element("td", runs == null ? "no" : counted(runs, "run")),
    actions && element("td", button("save", "Save this one", () => actions.addSave(candidate.number))),
  );
}

/** Only a picture that is in the data itself is shown, so that a result can load nothing. */
function pictureFigure(picture, caption) {
  if (!picture?.startsWith?.("data:image/jpeg;base64,")) return null;
  const image = Object.assign(element("img"), { src: picture, alt: caption });
  return element("figure", image, element("figcaption.quiet", caption));
}

function drawPictures(reference, candidates) {
  if (!reference) return null;
  const figures = candidates.map(({ picture, number, name, psnr }) =>
    pictureFigure(picture, `${number}: ${name}${psnr == null ? "" : `, ${psnr.toFixed(1)} dB`}`));
  return element("div.pictures", pictureFigure(reference, "Reference"), ...figures);
}

/** The pictures, the chart and the table, as a list of elements. */
export function drawCandidates(candidates, { runs, reference_picture: reference }, actions) {
  // Results that an earlier release stored in the browser have no numbers.
  const numbered = candidates.map((candidate, index) => ({ number: index + 1, ...candidate }));
  const titles = [["th", ""], ["th", "Checkpoint"], ...(runs ? [["th.number", "Finished"]] : []),
    ["th.number", "One step"], ["th.number", "Size"], ["th.number", "Time"], ["th", "Calibrated"]];
  const head = element("tr", ...titles.map(([kind, title]) => element(kind, title)));
  const ranked = runs ? numbered.map((one) => ({ ...one, error: one.finished_error })) : numbered;
  const chart = drawChart(ranked, `${runs ? "Finished" : "One step's"} error against file size`);
  const rows = numbered.map((candidate) => candidateRow(candidate, runs > 0, actions));
  return [drawPictures(reference, numbered), chart, element("table", head, ...rows)].filter(Boolean);
}
