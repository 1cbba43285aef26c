// Hides the inputs that a node marks as folded, for as long as they have their defaults.
//
// The frontend's own advanced inputs would not do: the classic canvas ignores them or leaves gaps
// for them, and Nodes 2.0 hides them even after they have been changed.

/** For each node: its `toggle` button, whether it `isOpen`, and the `defaults` of its folded widgets. */
const folds = new WeakMap();

function fitHeight(node) {
  const [width, height] = node.size;
  const needed = node.computeSize()[1];
  // A panel takes up the spare height, so its node only ever grows.
  const hasPanel = node.widgets.some(({ name }) => name === "weightpress_view");
  node.setSize([width, hasPanel ? Math.max(height, needed) : needed]);
  node.setDirtyCanvas(true, true);
}

export function addFolding(node) {
  const { required, optional } = node.constructor.nodeData.input;
  const inputs = { ...required, ...optional };
  const widgets = node.widgets?.filter(({ name }) => inputs[name]?.[1]?.folded) ?? [];
  if (!widgets.length) return;
  const fold = { isOpen: false, defaults: new Map(widgets.map((widget) => [widget, widget.value])) };
  const toggle = () => {
    if (!fold.isOpen) fold.closedHeight = node.size[1];
    fold.isOpen = !fold.isOpen;
    const before = node.computeSize()[1];
    updateFolding(node);
    const after = node.computeSize()[1];
    node.setSize([node.size[0], Math.max(after, fold.isOpen ? fold.closedHeight + after - before : fold.closedHeight)]);
  };
  fold.toggle = node.addWidget("button", "weightpress_more", null, toggle, { serialize: false, hideInPanel: true });
  fold.toggle.serialize = false;
  folds.set(node, fold);
  updateFolding(node);
  fitHeight(node);
}

export function updateFolding(node) {
  if (!folds.has(node)) return;
  const { defaults, toggle, isOpen } = folds.get(node);
  const label = isOpen ? "Fewer inputs" : "More inputs";
  let hasChanged = toggle.label !== label;
  toggle.label = label;
  for (const [widget, value] of defaults) {
    const isLinked = node.inputs.some((input) => input.widget?.name === widget.name && input.link != null);
    const isHidden = !isOpen && !isLinked && widget.value === value;
    if (Boolean(widget.hidden) === isHidden) continue;
    widget.options.hidden = widget.hidden = isHidden;
    hasChanged = true;
  }
  if (!hasChanged) return;
  node.widgets.push(node.widgets.pop()); // Nodes 2.0 draws the widgets again when their list changes.
  if (node.graph && node.computeSize()[1] > node.size[1]) fitHeight(node);
  node.setDirtyCanvas(true, true);
}
