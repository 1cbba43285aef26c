// The outputs of a batch, side by side: one table and one chart for each model.
import { drawChart } from "./chart.js";
import { counted, element, percent, sizeText } from "./text.js";

function outputRow(output) {
  const { loader, oldest_comfyui: oldest, calibrated_runs: runs } = output;
  const needs = oldest && oldest !== "any" ? `Needs ComfyUI ${oldest}.` : null;
  return element(
    output.best ? "tr.best" : "tr",
    element("td.number", output.number),
    element("td.name", output.name, runs == null ? null : element("p.quiet", `calibrated on ${counted(runs, "run")}`)),
    element("td.number", sizeText(output.bytes)),
    element("td.number", output.error == null ? "not measured" : percent(output.error)),
    element("td", output.native_gpus ?? ""),
    element("td", loader?.text, needs && element("p.quiet", needs)),
  );
}

function drawModel(model, outputs) {
  const points = outputs.map((output, index) => ({
    ...output, number: index + 1, name: output.output, bytes: output.output_bytes,
  }));
  const measured = points.filter((point) => point.error != null);
  for (const point of measured) {
    point.best = !measured.some((other) => other.bytes <= point.bytes && other.error < point.error);
  }
  const titles = [["th", ""], ["th", "File"], ["th.number", "Size"], ["th.number", "Weight error"],
    ["th", "Native on"], ["th", "Loader"]];
  const head = element("tr", ...titles.map(([kind, title]) => element(kind, title)));
  return element(
    "section",
    element("h2", `${model}, ${sizeText(outputs[0].input_bytes)}`),
    element("table", head, ...points.map(outputRow)),
    measured.length > 1 ? drawChart(points, "Weight error against file size") : null,
  );
}

export function drawBatch(outputs) {
  const models = new Set(outputs.map((output) => output.model));
  return [...models].map((model) => drawModel(model, outputs.filter((output) => output.model === model)));
}
