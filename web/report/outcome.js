// What a report says first.
import { button, counted, element } from "./text.js";

const UNUSUAL = 1.5;

/** A layer's error as a multiple of what is usual for its format, or null if that is unknown. */
export function timesUsual(layer, typicalErrors) {
  const usual = typicalErrors && Object.hasOwn(typicalErrors, layer.format) && typicalErrors[layer.format];
  return layer.error != null && usual ? layer.error / usual : null;
}

function unusualLayers({ tensors, typical_errors: typical, calibrated_runs: runs }) {
  return runs == null ? tensors.filter((layer) => timesUsual(layer, typical) > UNUSUAL) : [];
}

/** Whether the conversion went as well as its format allows. */
function drawQuality(data, keepAll) {
  if (data.output_error || data.error == null || !data.worst) return null;
  if (data.calibrated_runs != null) return element("p", `It is calibrated on ${counted(data.calibrated_runs, "run")}, for less error in the results.`);
  const unusual = unusualLayers(data);
  if (!unusual.length) return element("p", "Every layer came out as well as is usual for its format.");
  const keep = keepAll && button("keep-all", "Keep them in 16 bits", () => keepAll(unusual.map((layer) => layer.name)));
  return element("p", `${counted(unusual.length, "layer")} came out worse than is usual for the format. `, keep);
}

function drawNextStep({ saved, loader, input }, actions) {
  if (!saved?.node) return null;
  const said = element("span.quiet");
  const use = button("use", "Use this file", async () => {
    use.disabled = true;
    said.textContent = ` ${await actions.useFile(saved, input)}`;
    use.disabled = false;
  });
  const text = `${loader.verdict === "loads" ? "Open" : "Try"} it with ${saved.title}. `;
  return element("p", text, actions?.hasNode(saved.node) ? use : null, said);
}

function conversionOutcome(data, actions, keepAll) {
  const { saved, loader, skipped, kept } = data;
  if (kept) return element("div.note.outcome", element("strong", "Keep the file that you have. "), "No file was written.");
  const done = skipped ? "Already saved" : saved?.is_repair ? "Repaired, and saved as a new file" : "Saved";
  const isDoubtful = loader?.verdict === "wrong" || data.notes?.some((note) => note.warning);
  const parts = [saved && element("strong", `${done} in ${saved.folder}. `), drawQuality(data, keepAll), drawNextStep(data, actions)];
  return parts.some(Boolean) ? element(isDoubtful ? "div.note.warning.outcome" : "div.note.outcome", ...parts) : null;
}

function inspectionOutcome({ problems, without_problems: none }) {
  if (!problems.length) return element("div.note.outcome", element("strong", "Problems: "), `${none ?? "none"}.`);
  const isBroken = problems.some((problem) => problem.blocks_loading);
  const what = isBroken ? "ComfyUI cannot load this file correctly. That is why it gives noise, black images or an error." : "This file loads, but has a fault that can spoil its results.";
  const next = problems.every((problem) => problem.mendable) ? "Save Model repairs it, and changes no number." : "Saving alone does not repair it. The way out is below.";
  return element("div.note.warning.outcome", element("strong", what), element("p", next));
}

/** What happened, whether that is good, and what to do next. `actions` is missing outside the graph. */
export function drawOutcome(data, actions, keepAll) {
  if (data.kind === "inspection") return inspectionOutcome(data);
  return data.kind === "conversion" ? conversionOutcome(data, actions, keepAll) : null;
}
