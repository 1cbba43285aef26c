// What the panels' buttons do to the graph.
import { app } from "../../scripts/app.js";
import { requestRefresh } from "./refresh.js";
import { setWidget } from "./widgets.js";

const GAP = 40;

function overlaps(node, other) {
  return [0, 1].every((axis) => {
    const [start, otherStart] = [node.pos[axis], other.pos[axis]];
    return start < otherStart + other.size[axis] + GAP && otherStart < start + node.size[axis] + GAP;
  });
}

/** Adds a node in the first free place to the right of `beside`, and brings it into view. */
function addNode(type, beside) {
  const node = LiteGraph.createNode(type);
  if (!node) return null;
  node.pos = [beside.pos[0] + beside.size[0] + GAP, beside.pos[1]];
  while (beside.graph.nodes.some((other) => overlaps(node, other))) node.pos = [node.pos[0] + GAP, node.pos[1]];
  beside.graph.add(node);
  app.canvas.selectItems([node]);
  const [left, , width] = app.canvas.visible_area;
  const hidden = node.pos[0] + node.size[0] + GAP - (left + width);
  if (hidden > 0) app.canvas.ds.offset[0] -= hidden;
  beside.graph.setDirtyCanvas(true, true);
  return node;
}

/** The actions for the panel on one node. */
export function actionsFor(node) {
  return {
    chooseFormat(format) {
      setWidget(node, node.widgets.find((widget) => widget.name === "format"), format);
    },
    addSave() {
      node.connect(0, addNode("SaveSafetensors", node), 0);
      requestRefresh();
    },
    hasNode: (type) => type in LiteGraph.registered_node_types,
    async addLoader(type, name) {
      await app.refreshComboInNodes();
      const loader = addNode(type, node);
      const list = loader?.widgets?.find((widget) => widget.type === "combo");
      if (list) setWidget(loader, list, name);
    },
  };
}
