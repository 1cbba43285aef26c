// What the panels' buttons do to the graph.
import { app } from "../../scripts/app.js";
import { executionId, placesIn, slotNamed, sourceOf } from "./graph.js";
import { requestRefresh } from "./refresh.js";
import { setWidget } from "./widgets.js";

const GAP = 40;
const TWINS = { UNETLoader: "UnetLoaderGGUF", UnetLoaderGGUF: "UNETLoader", CLIPLoader: "CLIPLoaderGGUF", CLIPLoaderGGUF: "CLIPLoader" };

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

function fileWidget(node) {
  return node.widgets?.find((widget) => widget.type === "combo");
}

/** The widget that holds a loader's file name. It may be promoted to a subgraph's node. */
function nameOf(place) {
  const widget = fileWidget(place.node);
  const source = widget && sourceOf(place, slotNamed(place.node, widget.name));
  return source?.widget ? source : widget && { node: place.node, widget };
}

function placesBefore(place, found = new Map()) {
  for (const slot of place.node.inputs?.keys() ?? []) {
    const source = sourceOf(place, slot);
    if (source && !source.widget && !found.has(executionId(source))) placesBefore(source, found.set(executionId(source), source));
  }
  return found;
}

/** Gives a new loader the wires and the type of an old one, which it replaces. */
function takeOver(loader, old) {
  const type = old.widgets.find(({ name }) => name === "type");
  if (type) loader.widgets.find(({ name }) => name === "type").value = type.value;
  for (const link of [...(old.outputs[0].links ?? [])].map((id) => old.graph.getLink(id))) {
    loader.connect(0, old.graph.getNodeById(link.target_id), link.target_slot);
  }
  loader.pos = [...old.pos];
  old.graph.remove(old);
}

/** Makes the workflow load the saved file, and resolves to a sentence on what was done. */
async function useFile(place, { node: type, name, clip_type: clipType }, sourceName) {
  await app.refreshComboInNodes();
  const probe = LiteGraph.createNode(type);
  if (!fileWidget(probe).options.values.includes(name)) return "That file is gone. Run again to write it.";
  // A loader before this node gives the model that is converted, so it must keep its file.
  const before = placesBefore(place);
  const loaders = placesIn(app.graph).filter((one) => [type, TWINS[type]].includes(one.node.comfyClass) && !before.has(executionId(one)));
  const loading = (file) => loaders.filter((one) => String(nameOf(one)?.widget.value).split(/[\\/]/).at(-1) === file);
  if (loaders.some((one) => nameOf(one)?.widget.value === name)) return "This workflow's loader has it already.";
  const same = loading(sourceName).filter((one) => one.node.comfyClass === type);
  for (const { node, widget } of same.map(nameOf)) setWidget(node, widget, name);
  if (same.length) return "This workflow's loader is switched to it.";
  const loader = addNode(type, place.node);
  const old = loading(sourceName).find((one) => one.node.graph === loader.graph)?.node;
  const typeWidget = loader.widgets.find((widget) => widget.name === "type");
  if (old) takeOver(loader, old);
  else if (typeWidget?.options.values.includes(clipType)) typeWidget.value = clipType;
  setWidget(loader, fileWidget(loader), name);
  if (old) return "This workflow's loader is replaced by one that opens it.";
  return typeWidget ? "A loader is added. Check its type, since one encoder can serve several models." : "A loader is added.";
}

/** The actions for the panel on one node. `placeOf` gives the use of it that is shown. */
export function actionsFor(node, placeOf) {
  return {
    chooseFormat(format) {
      setWidget(node, node.widgets.find((widget) => widget.name === "format"), format);
    },
    addSave(output = 0) {
      node.connect(output, addNode("SaveSafetensors", node), 0);
      requestRefresh();
    },
    hasNode: (type) => type in LiteGraph.registered_node_types,
    useFile: (saved, sourceName) => useFile(placeOf(), saved, sourceName),
  };
}
