// What a saved report says first: where the file is, and how to use it.
import { button, element } from "./text.js";

const UNUSUAL = 1.5;

/** A layer's error as a multiple of what is usual for its format, or null if that is unknown. */
export function timesUsual(layer, typicalErrors) {
  const usual = typicalErrors && Object.hasOwn(typicalErrors, layer.format) && typicalErrors[layer.format];
  return layer.error != null && usual ? layer.error / usual : null;
}

export function errorInWords({ tensors, typical_errors: typical, calibrated_runs: runs }) {
  const ratios = tensors.map((layer) => timesUsual(layer, typical)).filter((ratio) => ratio != null);
  if (!ratios.length || runs != null) return null;
  const unusual = ratios.filter((ratio) => ratio > UNUSUAL).length;
  if (!unusual) return "Every layer's error is as usual for its format.";
  const who = unusual === 1 ? "1 layer has" : `${unusual.toLocaleString("en")} layers have`;
  return `${who} unusually much error for the format. They are red below, and can be kept in 16 bits.`;
}

/** Only the Save node's reports have `saved`. `actions` is missing outside the graph. */
export function drawOutcome({ saved, loader, skipped, kept }, actions) {
  if (kept) return element("p.note.outcome", element("strong", "Keep the file that you have. "), "No file was written.");
  if (!saved) return null;
  const canAdd = saved.node && actions?.hasNode(saved.node);
  const add = canAdd ? button("use", "Add that loader", () => actions.addLoader(saved.node, saved.name)) : null;
  const next = saved.node ? `${loader.verdict === "loads" ? "Open" : "Try"} it with ${saved.title}. ` : null;
  return element(
    loader?.verdict === "wrong" ? "p.note.warning.outcome" : "p.note.outcome",
    element("strong", `${skipped ? "Already saved" : "Saved"} in ${saved.folder}. `), next, add,
  );
}
