// Follows each queued prompt, and stores its results under the workflow that queued it.
//
// The frontend's `node.onExecuted` cannot do that. Depending on the version, it is skipped if the
// result arrives before the reply to POST /prompt, and after a change of tabs it is skipped or is
// called on the other workflow's node.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";
import { requestRefresh } from "./refresh.js";
import { markCached, markFailed, setResult } from "./results.js";

const SAVED_RUNS = "weightpress.runs";

/**
 * The unfinished runs, by prompt id. A run has its `workflow`'s path, whether it has `started`, and
 * the `nodes` with no result yet: `{ node, signature }` by execution id.
 */
const runs = new Map();
const ownPrompts = new Set();
const otherPrompts = new Set();
let lastTask = Promise.resolve();

/** Runs the tasks one at a time, so that a message is handled only after its prompt's id is known. */
function inOrder(task) {
  lastTask = lastTask.then(task).then(saveRuns).catch(console.error).finally(requestRefresh);
}

function saveRuns() {
  try {
    sessionStorage.setItem(SAVED_RUNS, JSON.stringify([...runs]));
  } catch {
    // Without storage, a run is forgotten when the page is reloaded.
  }
}

function savedRuns() {
  try {
    return JSON.parse(sessionStorage.getItem(SAVED_RUNS)) ?? [];
  } catch {
    return [];
  }
}

/** The ids of the nodes that a prompt runs: all of them, or the targets and what those need. */
function nodesToRun(prompt, targets) {
  const ids = new Set(targets?.length ? targets.map(String) : Object.keys(prompt));
  for (const id of ids) {
    for (const input of Object.values(prompt[id]?.inputs ?? {})) {
      if (Array.isArray(input)) ids.add(String(input[0]));
    }
  }
  return ids;
}

/** A run is forgotten only after its result is stored, so that a reload in between loses nothing. */
async function deliver(run, id, output) {
  if (!run.nodes[id] || !output) return;
  const { node, signature } = run.nodes[id];
  const stored = setResult(run.workflow, node, { report: output.weightpress?.[0], text: output.text?.[0] ?? "", signature });
  delete run.nodes[id];
  if (output.weightpress_new_files) app.refreshComboInNodes();
  await stored;
}

/** The error is shown once: on the node that raised it, or else on the last one that it stopped. */
function fail(run, ids = Object.keys(run.nodes), error = undefined, raisedBy = undefined) {
  const stopped = ids.filter((id) => run.nodes[id]);
  const shownOn = stopped.includes(raisedBy) ? raisedBy : stopped.at(-1);
  for (const id of stopped) {
    const { node, signature } = run.nodes[id];
    markFailed(run.workflow, node, id === shownOn ? error : undefined, signature);
    delete run.nodes[id];
  }
}

async function follow(run, request) {
  const reply = await request.catch(() => null);
  if (!reply?.prompt_id) return fail(run);
  // The server accepts a prompt if some of its outputs are valid, and leaves out the others.
  fail(run, Object.values(reply.node_errors ?? {}).flatMap((error) => error.dependent_outputs ?? []));
  ownPrompts.add(reply.prompt_id);
  if (Object.keys(run.nodes).length) runs.set(reply.prompt_id, run);
}

function watchQueueing(describeWorkflow) {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, data, options, ...rest) {
    const request = queuePrompt.call(this, number, data, options, ...rest);
    try {
      const { path, nodes } = describeWorkflow();
      const ids = nodesToRun(data.output, options?.partialExecutionTargets);
      const owed = Object.fromEntries(Object.entries(nodes).filter(([id]) => ids.has(id)));
      inOrder(async () => follow({ workflow: await path, nodes: owed }, request));
    } catch (error) {
      console.error(error); // An error here must not make a queued prompt look rejected.
    }
    return request;
  };
}

function onMessage(kind, action) {
  api.addEventListener(kind, ({ detail }) => inOrder(() => {
    const run = runs.get(detail.prompt_id);
    if (!run && kind === "executed" && !ownPrompts.has(detail.prompt_id)) otherPrompts.add(detail.prompt_id);
    return run && action(run, detail);
  }));
}

function watchMessages() {
  onMessage("execution_start", (run) => {
    run.started = true;
  });
  onMessage("executed", (run, { node, output }) => deliver(run, node, output));
  // The server sends a cached result again only if the node is an output node.
  onMessage("execution_cached", (run, { nodes }) => {
    for (const id of nodes.filter((id) => run.nodes[id])) {
      markCached(run.workflow, run.nodes[id].node, run.nodes[id].signature);
      run.nodes[id].cached = true;
    }
  });
  onMessage("execution_success", (run, { prompt_id }) => runs.delete(prompt_id));
  for (const kind of ["execution_error", "execution_interrupted"]) {
    onMessage(kind, (run, { prompt_id, node_id: id, exception_type: type, exception_message: message }) => {
      const error = type?.endsWith(".NodeError") ? message.trim() : undefined;
      fail(run, Object.keys(run.nodes).filter((id) => !run.nodes[id].cached), error, String(id));
      runs.delete(prompt_id);
    });
  }
}

async function getJson(route) {
  return (await api.fetchApi(route)).json();
}

async function historyOf(promptId) {
  return (await getJson(`/history/${encodeURIComponent(promptId)}`))[promptId];
}

/** Ends the runs whose messages never arrived, because of a disconnect or removal from the queue. */
async function recoverRuns() {
  if (!runs.size) return;
  const queue = await getJson("/queue");
  const queued = new Set([...queue.queue_running, ...queue.queue_pending].map(([, promptId]) => promptId));
  for (const [promptId, run] of [...runs].filter(([promptId]) => !queued.has(promptId))) {
    const history = await historyOf(promptId);
    for (const [id, output] of Object.entries(history?.outputs ?? {})) await deliver(run, id, output);
    // A run that started and has no history was lost when the server stopped.
    if (history ? history.status?.status_str === "error" : run.started) fail(run);
    runs.delete(promptId);
  }
}

/**
 * Takes the results of prompts that were queued some other way, such as by a queue manager, if they
 * carry the id of the workflow on the canvas. Their inputs are unknown, so they get no signature.
 */
async function adoptOtherPrompts(describeWorkflow) {
  for (const promptId of otherPrompts) {
    otherPrompts.delete(promptId);
    const history = await historyOf(promptId);
    const [, , prompt, extra] = history?.prompt ?? [];
    const { path, graphId, nodes } = describeWorkflow();
    if (extra?.extra_pnginfo?.workflow?.id !== graphId) continue;
    for (const [id, { node }] of Object.entries(nodes)) {
      if (id in prompt) deliver({ workflow: await path, nodes: { [id]: { node } } }, id, history.outputs[id]);
    }
  }
}

/**
 * Starts following runs. `describeWorkflow` describes the workflow on the canvas: it returns a
 * promise of its `path`, its `graphId`, and its `nodes` in the same form as a run's `nodes`.
 */
export function watchRuns(describeWorkflow) {
  for (const [promptId, run] of savedRuns()) {
    runs.set(promptId, run);
    ownPrompts.add(promptId);
  }
  watchQueueing(describeWorkflow);
  watchMessages();
  api.addEventListener("reconnected", () => inOrder(recoverRuns));
  api.addEventListener("status", ({ detail }) => {
    if (detail?.exec_info?.queue_remaining !== 0) return;
    inOrder(recoverRuns);
    inOrder(() => adoptOtherPrompts(describeWorkflow));
  });
  inOrder(recoverRuns);
}

/** Whether this node is still waiting for a result from an unfinished run. */
export function isAwaited(workflow, node) {
  return [...runs.values()].some((run) => {
    return run.workflow === workflow && Object.values(run.nodes).some((owed) => owed.node === node && !owed.cached);
  });
}

export function moveRuns(oldPath, newPath) {
  inOrder(() => {
    for (const run of runs.values()) {
      if (run.workflow === oldPath) run.workflow = newPath;
    }
  });
}
