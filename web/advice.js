// Asks the server for a Quantize node's table of formats whenever its file or its settings change.
import { api } from "../../scripts/api.js";
import { slotNamed, sourceOf, valuesOf } from "./graph.js";

const LOAD = "LoadCheckpointFP8";

/** For each node: the `request` that was last sent, its `answer`, and whether one is `awaited`. */
const states = new WeakMap();

/** The values of the Load node that feeds an input, or null if something else does. */
function loadedInto(place, input) {
  const source = sourceOf(place, slotNamed(place.node, input));
  return source?.node.comfyClass === LOAD ? valuesOf(source) : null;
}

async function ask(state, body) {
  Object.assign(state, { request: body, awaited: true });
  try {
    const response = await api.fetchApi("/weightpress/advice", { method: "POST", body });
    const answer = await response.json();
    state.answer = answer.rows || answer.error ? answer : undefined;
  } catch {
    state.answer = undefined; // The node then shows its last run, as it does with no Load node.
  }
  state.awaited = false;
}

/** The latest advice for the node, if its checkpoint comes straight from a Load node. */
export function adviceAt(place) {
  const { node } = place;
  const load = loadedInto(place, "checkpoint");
  if (!load?.ckpt_name) return undefined;
  if (!states.has(node)) states.set(node, {});
  const state = states.get(node);
  const quantize = valuesOf(place);
  const format = quantize.format;
  // Choosing another row of the table does not change the table.
  if (state.answer?.rows?.some((row) => row.format === format)) quantize.format = "recommended";
  const body = JSON.stringify({ load, quantize, like: loadedInto(place, "like") });
  if (body !== state.request && !state.awaited) ask(state, body);
  return {
    answer: state.answer,
    format,
    isStale: state.awaited,
    isSaved: Boolean(node.outputs[0].links?.length),
    isCalibrated: Boolean(sourceOf(place, slotNamed(node, "calibration"))),
  };
}
