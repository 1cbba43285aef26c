// The widget that shows a result on a node: the report panel, or a few lines of text.
import { markOld, showReport, showText } from "./report/panel.js";

const PANEL_SIZE = [520, 640];

function addHost(node, isPanel) {
  const least = isPanel ? 200 : 64;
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
      if (event.composedPath()[0].closest?.("input, button, .cell")) event.stopPropagation();
    });
  }
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => least };
  node.addDOMWidget("weightpress_view", "weightpress_view", frame, options).serialize = false;
  return host;
}

/**
 * Adds the widget, and returns a function that updates it. That function redraws only what changed,
 * so the table keeps its filter, order and scroll position.
 */
export function addView(node, isPanel) {
  const host = addHost(node, isPanel);
  const placeholder = `Queue the workflow to see ${isPanel ? "the report" : "the result"}.`;
  let shown = {};

  showText(host, placeholder);
  const [width, height] = node.computeSize();
  node.setSize(isPanel ? PANEL_SIZE : [Math.max(width, 380), height]);

  return function update({ result, whyOld, keeping }) {
    if (result !== shown.result) {
      shown = { result };
      if (result?.report) shown.setKeeping = showReport(host, JSON.parse(result.report));
      else showText(host, result?.text ?? placeholder);
    }
    if (whyOld !== shown.whyOld) markOld(host, whyOld);
    if (keeping?.revision !== shown.revision) shown.setKeeping?.(keeping);
    Object.assign(shown, { whyOld, revision: keeping?.revision });
  };
}
