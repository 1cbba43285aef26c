// Puts each node's result on the node: the report panel, or a few lines of text.
import { app } from "../../scripts/app.js";
import { showReport, showText } from "./report/panel.js";
import { recall, remember } from "./store.js";

const PANELS = ["SaveSafetensors", "WeightpressInspect", "WeightpressCompare"];
const TEXTS = [
  "WeightpressQuantize", "WeightpressSnapshot", "WeightpressSaveAmax", "WeightpressToModel",
  "WeightpressToClip",
];
const PANEL_SIZE = [520, 640];
const LONGEST_CHAIN = 100;

/** The keep list of the nearest quantize node on the wire that leads here. */
function keepingFor(start) {
  let node = start;
  for (let step = 0; node && step < LONGEST_CHAIN; step++) {
    const slot = node.inputs.findIndex((input) => ["checkpoint", "b"].includes(input.name));
    node = slot < 0 ? null : node.getInputNode(slot);
    const widget = node?.widgets?.find(({ name }) => name === "keep");
    if (widget) {
      const linked = node.inputs.some((input) => input.name === "keep" && input.link != null);
      return linked ? undefined : keepList(node, widget);
    }
  }
}

function keepList(node, widget) {
  const pattern = (name) => name.replace(/[,\s\p{Cc}]/gu, "*"); // Those would end or trim it.
  return {
    has: (name) => widget.value.split(/[,\n]/).some((line) => line.trim() === pattern(name)),
    add(name) {
      widget.value = [widget.value.trimEnd(), pattern(name)].filter(Boolean).join("\n");
      widget.callback?.(widget.value);
      node.setDirtyCanvas(true, true);
      app.extensionManager?.workflow?.activeWorkflow?.changeTracker?.checkState();
    },
  };
}

function after(node, method, action) {
  const before = node[method];
  node[method] = function (...given) {
    const result = before?.apply(this, given);
    action(...given);
    return result;
  };
}

function addView(node, isPanel) {
  const least = isPanel ? 200 : 64;
  const host = document.createElement("div");
  const frame = document.createElement("div");
  // The content is taken out of the flow, so that the node sets the size and not the reverse.
  host.className = "weightpress-view";
  host.style.cssText = "position: absolute; inset: 0; overflow: auto; border-radius: 6px";
  frame.style.cssText = `position: relative; min-height: ${least - 20}px; height: 100%`;
  frame.append(host);
  host.tabIndex = -1;
  host.dataset.captureWheel = "true";
  host.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && host.scrollHeight > host.clientHeight) event.stopPropagation();
  });
  // The canvas would take a click for a drag, and typing for its shortcuts.
  for (const kind of ["pointerdown", "keydown"]) {
    host.addEventListener(kind, (event) => {
      if (event.composedPath()[0].closest?.("input, button, .cell")) event.stopPropagation();
    });
  }
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => least };
  node.addDOMWidget("weightpress_view", "weightpress_view", frame, options).serialize = false;
  return host;
}

function attach(node, isPanel) {
  const host = addView(node, isPanel);
  const key = () => [node.graph?.id, node.id, node.comfyClass].join("/");
  let fresh = false;

  function show({ report, text }) {
    if (report) showReport(host, JSON.parse(report), keepingFor(node));
    else showText(host, text);
  }

  showText(host, `Queue the workflow to see ${isPanel ? "the report" : "the result"}.`);
  const [width, height] = node.computeSize();
  node.setSize(isPanel ? PANEL_SIZE : [Math.max(width, 380), height]);
  after(node, "onExecuted", (output) => {
    const result = { report: output?.weightpress?.[0], text: output?.text?.[0] ?? "" };
    fresh = true;
    show(result);
    remember(key(), result);
  });
  // The links, which lead to the keep list, are there only once the whole graph is.
  after(node, "onConfigure", () => setTimeout(async () => {
    const result = await recall(key());
    if (result && !fresh) show(result);
  }));
}

app.registerExtension({
  name: "weightpress.results",
  nodeCreated(node) {
    const isPanel = PANELS.includes(node.comfyClass);
    if (isPanel || TEXTS.includes(node.comfyClass)) attach(node, isPanel);
  },
});
