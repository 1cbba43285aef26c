// The widget that shows a result on a node: the report panel, or a few lines of text.
import { actionsFor } from "./actions.js";
import { markError, markOld, showAdvice, showReport, showText } from "./report/panel.js";

/** For each kind of view: its least height, the node's size when it is new, and its first text. */
const KINDS = {
  panel: { least: 200, size: [440, 460], placeholder: "Click Run to see the report." },
  text: { least: 64, size: [380, 0], placeholder: "Click Run to see the result." },
  advice: { least: 80, size: [480, 560], placeholder: "The formats appear here when a model is chosen, or after a run." },
};
const TEXT_BOX_HEIGHT = 56;

function addHost(node, least) {
  const host = document.createElement("div");
  const frame = document.createElement("div");
  // The content is positioned absolutely, so that it takes the node's size and cannot enlarge it.
  host.className = "weightpress-view";
  host.style.cssText = "position: absolute; inset: 0; overflow: auto; border-radius: 6px";
  frame.style.cssText = `position: relative; min-height: ${least - 20}px; height: 100%`;
  frame.append(host);
  host.tabIndex = -1;
  host.dataset.captureWheel = "true";
  host.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && host.scrollHeight > host.clientHeight) event.stopPropagation();
  });
  // Otherwise the canvas would treat a click as the start of a drag, and typing as its shortcuts.
  for (const kind of ["pointerdown", "keydown"]) {
    host.addEventListener(kind, (event) => {
      if (event.composedPath()[0].closest?.("input, button, summary, .cell, .choice")) event.stopPropagation();
    });
  }
  const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: () => least };
  node.addDOMWidget("weightpress_view", "weightpress_view", frame, options).serialize = false;
  return host;
}

/**
 * Adds the widget, and returns a function that updates it. That function redraws only what changed,
 * so the table keeps its filter, order and scroll position.
 */
export function addView(node, kind) {
  const { least, size, placeholder } = KINDS[kind];
  const host = addHost(node, least);
  let shown = {};
  let currentPlace;
  const actions = actionsFor(node, () => currentPlace);

  // Otherwise the boxes for several lines of text would take most of the node's spare height.
  for (const widget of node.widgets.filter(({ type }) => type === "customtext")) {
    widget.options.getMaxHeight = () => TEXT_BOX_HEIGHT;
  }
  showText(host, placeholder);
  node.setSize(node.computeSize().map((needed, axis) => Math.max(needed, size[axis])));

  return function update({ place, result, waiting, whyOld, error, advice, keeping }) {
    currentPlace = place;
    const text = result ? undefined : waiting;
    const table = advice?.answer && JSON.stringify(advice);
    if (table !== shown.table || (!table && (result !== shown.result || text !== shown.text))) {
      shown = { result, table, text };
      if (table) showAdvice(host, advice, actions);
      else if (result?.report && kind === "panel") shown.setKeeping = showReport(host, JSON.parse(result.report), actions);
      else showText(host, (kind === "advice" ? null : result?.text) ?? text ?? placeholder);
    }
    const old = table ? undefined : whyOld;
    if (old !== shown.old) markOld(host, old);
    if (error !== shown.error) markError(host, error);
    if (keeping?.revision !== shown.revision) shown.setKeeping?.(keeping);
    Object.assign(shown, { old, error, revision: keeping?.revision });
  };
}
