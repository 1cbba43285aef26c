// A measurement's chart of error against size, and the table of its candidates.
import { counted, element, percent, printable, sizeText } from "./text.js";

const [CHART_WIDTH, CHART_HEIGHT] = [480, 240];
const MARGIN = { left: 52, right: 24, top: 16, bottom: 36 };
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
  const frame = { class: "chart", viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`, role: "img", "aria-label": label };
  const legend = element("p.quiet", "Filled points are the best trade-offs: nothing smaller has less error.");
  return element("section", element("h2", label), shape("svg", frame, ...axes, front, ...dots), legend);
}

function candidateRow(candidate) {
  const { calibrated_runs: runs, seconds_per_step: seconds } = candidate;
  return element(
    candidate.best ? "tr.best" : "tr",
    element("td.number", candidate.number),
    element("td.name", candidate.name),
    element("td.number", candidate.error == null ? "NaN" : percent(candidate.error)),
    element("td.number", sizeText(candidate.bytes)),
    element("td.number", seconds == null ? "" : `${seconds.toPrecision(3)} s`),
    element("td", runs == null ? "no" : counted(runs, "run")),
  );
}

/** The chart and the table, as a list of elements. */
export function drawCandidates(candidates) {
  // Results that an earlier release stored in the browser have no numbers.
  const numbered = candidates.map((candidate, index) => ({ number: index + 1, ...candidate }));
  const titles = [["th", ""], ["th", "Checkpoint"], ["th.number", "Error"], ["th.number", "Size"],
    ["th.number", "Step"], ["th", "Calibrated"]];
  const head = element("tr", ...titles.map(([kind, title]) => element(kind, title)));
  const chart = drawChart(numbered, "Output error against file size");
  return [chart, element("table", head, ...numbered.map(candidateRow))];
}
