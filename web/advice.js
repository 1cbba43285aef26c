// Asks the server for a Quantize node's table of formats whenever its file or its settings change.
import { slotNamed, sourceOf, valuesOf } from "./graph.js";
import { ask as askRoute, runPrompt } from "./queue.js";
import { requestRefresh } from "./refresh.js";

const LOAD = "LoadCheckpointFP8";

/** For each node: the last `request` and its `file`, the `answer`, and whether one is `awaited`. */
const states = new WeakMap();

/** The values of the Load node that feeds an input, or null if something else does. */
function loadedInto(place, input) {
  const source = sourceOf(place, slotNamed(place.node, input));
  return source?.node.comfyClass === LOAD ? valuesOf(source) : null;
}

/** With no answer, the node shows its last run, as it does with no Load node. */
async function fetchAdvice(request) {
  const answer = await askRoute("/weightpress/advice", request);
  return answer.rows || answer.error ? answer : undefined;
}

/** The whole table of a large model takes seconds, so another file first gets a brief one. */
async function ask(state, request) {
  const isNewFile = state.file !== request.load.ckpt_name;
  Object.assign(state, { request: JSON.stringify(request), file: request.load.ckpt_name, awaited: true });
  if (isNewFile) {
    state.answer = await fetchAdvice({ ...request, brief: true });
    requestRefresh();
  }
  state.answer = await fetchAdvice(request);
  if (request.quantize.format === "recommended") state.usual = new Set(state.answer?.rows?.map((row) => row.format));
  state.awaited = false;
  requestRefresh();
}

async function checkGpu(state, load) {
  Object.assign(state, { isChecking: true, checkError: undefined });
  requestRefresh();
  try {
    await runPrompt({
      weightpress_load: { class_type: LOAD, inputs: load },
      weightpress_check: { class_type: "WeightpressCheckGpu", inputs: { checkpoint: ["weightpress_load", 0] } },
    });
  } catch (error) {
    state.checkError = error.message;
  }
  Object.assign(state, { isChecking: false, request: undefined });
  requestRefresh();
}

/** Asks again if the file, the settings or the server have changed. */
function keepCurrent(state, place, load, serverStart) {
  const quantize = valuesOf(place);
  // The usual formats are always listed, so choosing among them does not change the table.
  if (state.usual?.has(quantize.format)) quantize.format = "recommended";
  const request = { load, quantize, like: loadedInto(place, "like"), serverStart };
  if (JSON.stringify(request) !== state.request && !state.awaited) ask(state, request);
}

/**
 * The latest advice for the node. If its checkpoint does not come straight from a Load node, that is
 * the table of its last run, in `result`.
 */
export function adviceAt(place, result, serverStart) {
  const { node } = place;
  const load = loadedInto(place, "checkpoint");
  if (!states.has(node)) states.set(node, {});
  const state = states.get(node);
  if (load && !load.ckpt_name?.includes("/")) return { answer: { error: "Choose your model in Load Checkpoint.", isHint: true } };
  if (load) keepCurrent(state, place, load, serverStart);
  const { format, gpu } = valuesOf(place);
  return {
    answer: load ? state.answer : result?.report && JSON.parse(result.report),
    format,
    isStale: state.awaited,
    isSaved: Boolean(node.outputs[0].links?.length),
    isCalibrated: Boolean(sourceOf(place, slotNamed(node, "calibration"))),
    showsAll: Boolean(state.showsAll),
    toggleAll() {
      state.showsAll = !state.showsAll;
      requestRefresh();
    },
    isChecking: Boolean(state.isChecking),
    checkError: state.checkError,
    // The check is of this PC, so it says nothing about a GPU that the user has named.
    checkGpu: gpu?.trim() || !load ? undefined : () => checkGpu(state, load),
  };
}
