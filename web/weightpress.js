// The extension's entry point. It adds a view to each node that shows a result, and keeps it current.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";
import { adviceAt } from "./advice.js";
import { addFolding, updateFolding } from "./folding.js";
import { executionId, placesIn, signatureOf } from "./graph.js";
import { keepingAt } from "./keep.js";
import { requestRefresh, startRefreshing } from "./refresh.js";
import { lookUp, moveResults } from "./results.js";
import { isAwaited, moveRuns, watchRuns } from "./runs.js";
import { addView } from "./view.js";
import { watchWidgets } from "./widgets.js";

const PANELS = ["SaveSafetensors", "WeightpressInspect", "WeightpressCompare", "WeightpressMeasure"];
const TEXTS = [
  "WeightpressSnapshot", "WeightpressSaveAmax", "WeightpressLoadCalibration", "WeightpressToModel",
  "WeightpressToClip", "WeightpressCheckGpu",
];
const QUANTIZE = "WeightpressQuantize";
const LEAST_WIDTH = 220; // A narrower node would cut off its title.
const OPENING_CHECK_MS = 100;
const LONGEST_OPENING_MS = 5000;

const views = new WeakMap();
const tabPaths = new WeakMap();
/** For each subgraph, the subgraph node through which the user last opened it. */
const openedFrom = new WeakMap();
let reconnectedAt = 0;

function activePath() {
  return app.extensionManager.workflow.activeWorkflow?.path;
}

/**
 * The path of the tab that the graph on the canvas belongs to. While a workflow opens, its graph
 * can be run for a moment before its tab is the active one.
 */
async function pathOfGraph() {
  const [graphId, path] = [app.graph.id, activePath()];
  for (let waited = 0; waited < LONGEST_OPENING_MS; waited += OPENING_CHECK_MS) {
    const tab = app.extensionManager.workflow.activeWorkflow;
    if (tab?.activeState?.id === graphId) return tab.path;
    await new Promise((resolve) => setTimeout(resolve, OPENING_CHECK_MS));
  }
  return path;
}

function placesWithViews() {
  return placesIn(app.graph).filter(({ node }) => views.has(node));
}

function nodeName(place) {
  return [app.graph.id, executionId(place), place.node.comfyClass].join("/");
}

function describeWorkflow() {
  followRenames(); // Otherwise the results from before a rename could replace those of this run.
  const signatures = new Map();
  const nodes = placesWithViews().map((place) => {
    return [executionId(place), { node: nodeName(place), signature: signatureOf(place, signatures) }];
  });
  return { path: pathOfGraph(), graphId: app.graph.id, nodes: Object.fromEntries(nodes) };
}

/** Saving a new workflow, or renaming one, changes the path under which its results are stored. */
function followRenames() {
  for (const tab of app.extensionManager.workflow.openWorkflows.filter(Boolean)) {
    const before = tabPaths.get(tab) ?? tab.path;
    if (before !== tab.path) {
      moveResults(before, tab.path);
      moveRuns(before, tab.path);
    }
    tabPaths.set(tab, tab.path);
  }
}

/** A node in a subgraph that is used twice has one view. It shows the instance that was opened last. */
function shownPlaces() {
  const chosen = new Map();
  for (const place of placesWithViews()) {
    const isOpened = place.hosts.every((host) => (openedFrom.get(host.subgraph) ?? host) === host);
    if (!chosen.has(place.node) || isOpened) chosen.set(place.node, place);
  }
  return chosen.values();
}

function whyOld(place, { result, restored, failed }, signatures) {
  if (isAwaited(activePath(), nodeName(place))) return "a newer run has not reached this node yet.";
  if (failed) return "the last run failed or was cancelled.";
  if (restored) return "it is from before this page was loaded. Run the workflow again.";
  if (place.node.comfyClass === "WeightpressSnapshot" && result.time < reconnectedAt) {
    return "ComfyUI may have restarted since, which starts the recording again.";
  }
  if (result.signature === undefined) return "it was queued from elsewhere, perhaps with other inputs.";
  if (result.signature !== signatureOf(place, signatures)) return "this node, or one before it, has changed since.";
  return undefined;
}

/** What a node with no result says. */
function waitingText(place, { failed, cached }) {
  if (isAwaited(activePath(), nodeName(place))) return "Working… The result will appear here.";
  if (failed) return "The last run failed or was cancelled.";
  return cached ? "Nothing has changed since ComfyUI last ran this node, so it was skipped." : undefined;
}

/** An error is shown until the inputs that led to it change. */
function errorOf(place, { error, errorSignature }, signatures) {
  return !isAwaited(activePath(), nodeName(place)) && errorSignature === signatureOf(place, signatures) ? error : undefined;
}

function refresh() {
  if (!activePath()) return;
  followRenames();
  for (const { node } of placesIn(app.graph)) updateFolding(node);
  const signatures = new Map();
  for (const place of shownPlaces()) {
    const { node } = place;
    const entry = lookUp(activePath(), nodeName(place), [node.graph.id, node.id, node.comfyClass].join("/"));
    const isQuantize = node.comfyClass === QUANTIZE;
    views.get(node)({
      place,
      result: entry.result,
      waiting: waitingText(place, entry),
      whyOld: entry.result && whyOld(place, entry, signatures),
      error: errorOf(place, entry, signatures),
      advice: isQuantize ? adviceAt(place, entry.result, reconnectedAt) : undefined,
      keeping: !isQuantize && entry.result?.report && keepingAt(place),
    });
  }
}

app.registerExtension({
  name: "weightpress.results",
  setup() {
    watchRuns(describeWorkflow);
    app.canvas.canvas.addEventListener("subgraph-opened", ({ detail }) => {
      openedFrom.set(detail.subgraph, detail.fromNode);
      requestRefresh();
    });
    api.addEventListener("reconnected", () => {
      reconnectedAt = Date.now();
      requestRefresh();
    });
    api.addEventListener("graphChanged", requestRefresh);
    startRefreshing(refresh);
  },
  afterConfigureGraph() {
    // This is not awaited, because the workflow's tab becomes active only after the hook returns.
    pathOfGraph().then(requestRefresh);
  },
  loadedGraphNode(node) {
    updateFolding(node);
    // The templates ask for a file with words in its place, which must not look like an error.
    const [list] = node.widgets ?? [];
    if (Array.isArray(list?.options?.values) && /^choose (your|its) \w+$/.test(list.value)) {
      list.options.values = [list.value, ...list.options.values];
    }
  },
  nodeCreated(node) {
    if (node.constructor.nodeData?.category !== "weightpress") return;
    watchWidgets(node);
    addFolding(node);
    node.setSize([Math.max(node.size[0], LEAST_WIDTH), node.size[1]]);
    if (PANELS.includes(node.comfyClass)) views.set(node, addView(node, "panel"));
    else if (TEXTS.includes(node.comfyClass)) views.set(node, addView(node, "text"));
    else if (node.comfyClass === QUANTIZE) views.set(node, addView(node, "advice"));
  },
});
