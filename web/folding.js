// Folds away the inputs that a node marks as advanced, for as long as they have their defaults.
import { requestRefresh } from "./refresh.js";

const folds = new WeakMap();

function fitHeight(node) {
  const [width, height] = node.size;
  const needed = node.computeSize()[1];
  // A panel takes up the spare height, so its node only ever grows.
  const hasPanel = node.widgets.some(({ name }) => name === "weightpress_view");
  node.setSize([width, hasPanel ? Math.max(height, needed) : needed]);
  node.setDirtyCanvas(true, true);
}

/** Nodes 2.0 has a button of its own for this, so ours is only for the classic canvas. */
export function addFolding(node) {
  const defaults = new Map(node.widgets?.filter((widget) => widget.options?.advanced).map((widget) => [widget, widget.value]));
  if (!defaults.size) return;
  const toggle = node.addWidget("button", "weightpress_more", null, () => {
    node.showAdvanced = !node.showAdvanced;
    updateFolding(node);
    fitHeight(node);
    requestRefresh();
  }, { serialize: false, canvasOnly: true, hideInPanel: true, socketless: true });
  toggle.serialize = false;
  folds.set(node, { defaults, toggle });
  updateFolding(node);
  fitHeight(node);
}

export function updateFolding(node) {
  if (!folds.has(node)) return;
  const { defaults, toggle } = folds.get(node);
  toggle.label = node.showAdvanced ? "Fewer inputs" : "More inputs";
  let hasChanged = false;
  for (const [widget, value] of defaults) {
    const isLinked = node.inputs.some((input) => input.widget?.name === widget.name && input.link != null);
    const isFolded = widget.value === value && !isLinked;
    if (widget.advanced === isFolded) continue;
    widget.options.advanced = widget.advanced = isFolded;
    hasChanged = true;
  }
  if (!hasChanged) return;
  node.widgets.push(node.widgets.pop()); // Nodes 2.0 draws the widgets again when their list changes.
  if (node.graph && node.computeSize()[1] > node.size[1]) fitHeight(node);
}
