// Connects a report's keep buttons to the keep inputs of the quantize nodes on its wire.
import { executionId, slotNamed, sourceOf } from "./graph.js";
import { setWidget } from "./widgets.js";

const QUANTIZERS = ["QuantizeFP8Scaled", "WeightpressQuantize"];
const ON_THE_WAY = [...QUANTIZERS, "DequantizeToBF16"];

/**
 * Returns `lists`, the widgets that hold the keep text, or else an `obstacle` to show to the user.
 * If the wire has several quantize nodes, a layer stays unquantized only if all of them keep it.
 */
function keepLists(place) {
  const wire = place.node.comfyClass === "WeightpressCompare" ? "b" : "checkpoint";
  const lists = [];
  const visited = new Set();
  let source = sourceOf(place, slotNamed(place.node, wire));
  while (ON_THE_WAY.includes(source?.node.comfyClass) && !visited.has(executionId(source))) {
    const { node } = source;
    visited.add(executionId(source));
    if (QUANTIZERS.includes(node.comfyClass)) {
      const list = sourceOf(source, slotNamed(node, "keep"));
      if (!list?.widget) {
        return { obstacle: `the keep input of “${node.title}” is linked. Add the layer where its text comes from.` };
      }
      lists.push(list);
    }
    source = sourceOf(source, slotNamed(node, "checkpoint"));
  }
  if (source?.node.comfyClass === "ApplyAmaxArtefact") {
    return { obstacle: `“${source.node.title}” has no keep input. Add the layer to disable_list in its config.` };
  }
  if (lists.length) return { lists };
  if (!source) return { obstacle: "no active node is connected to this one." };
  return { obstacle: `there is no active quantize node between “${source.node.title}” and this node.` };
}

function contains(name, pattern) {
  let at = 0;
  for (const piece of pattern.split("*")) {
    at = name.indexOf(piece, at);
    if (at < 0) return false;
    at += piece.length;
  }
  return true;
}

/** Matches as the quantize nodes do: a tensor's whole name matches only that tensor. */
function isListed(name, text, allNames) {
  const patterns = text.split(/[,\r\n]/).map((pattern) => pattern.trim()).filter(Boolean);
  return patterns.some((pattern) => (allNames.has(pattern) ? pattern === name : contains(name, pattern)));
}

function addLayer(place, name, allNames) {
  // A comma, a space or a control character would split the pattern or be trimmed from it.
  const pattern = name.replace(/[,\s\p{Cc}]/gu, "*");
  for (const { node, widget } of keepLists(place).lists ?? []) {
    if (isListed(name, textOf(widget), allNames)) continue;
    setWidget(node, widget, [textOf(widget).trimEnd(), pattern].filter(Boolean).join("\n"));
  }
}

function textOf(widget) {
  return String(widget.value ?? "");
}

/** The state of the keep buttons for the current wiring, as the table's `setKeeping` takes it. */
export function keepingAt(place) {
  const { lists = [], obstacle } = keepLists(place);
  return {
    obstacle,
    has: (name, allNames) => !obstacle && lists.every(({ widget }) => isListed(name, textOf(widget), allNames)),
    add: (name, allNames) => addLayer(place, name, allNames),
    revision: JSON.stringify([executionId(place), obstacle, lists.map(({ widget }) => textOf(widget))]),
  };
}
