// Reads a workflow's wiring as the server will see it. A "place" is `{ node, hosts }`: a node, and
// the subgraph nodes that hold it, outermost first. A subgraph that is used twice gives each of its
// nodes two places.
//
// `app.graphToPrompt` resolves the same wiring, but it must not be called on every edit: it runs
// each widget's `serializeValue`, and some of those upload files or pick random text.

const MUTED = 2;
const BYPASSED = 4;
const MOST_HOPS = 1000;
// Signatures ignore these widgets, because the frontend changes them as soon as a run is queued.
const SEEDS = ["seed", "noise_seed"];

export function placesIn(graph, hosts = []) {
  return graph.nodes.flatMap((node) => {
    return node.subgraph ? placesIn(node.subgraph, [...hosts, node]) : [{ node, hosts }];
  });
}

/** The node's id in a prompt and in the server's messages, such as "7" or "12:7". */
export function executionId({ node, hosts }) {
  return [...hosts, node].map(({ id }) => id).join(":");
}

export function slotNamed(node, name) {
  return node.inputs.findIndex((input) => input.name === name);
}

function linkInto(node, slot) {
  // A subgraph node overrides this method to give the link behind one of its outputs.
  return slot < 0 ? null : LGraphNode.prototype.getInputLink.call(node, slot);
}

/** The input that a bypassed node passes to an output: the one in that slot, or the first that fits. */
function bypassSlot(node, output) {
  const fits = (input) => input && LiteGraph.isValidConnection(input.type, node.outputs[output].type);
  return fits(node.inputs[output]) ? output : node.inputs.findIndex(fits);
}

function fromInput({ node, hosts }, slot, hops) {
  const link = linkInto(node, slot);
  if (link) return fromLink(link, node.graph, hosts, hops);
  const widget = node.inputs[slot] && node.getWidgetFromSlot(node.inputs[slot]);
  return widget ? { node, hosts, widget } : null;
}

function fromLink(link, graph, hosts, hops) {
  if (hops > MOST_HOPS) return null;
  if (link.originIsIoNode) {
    const host = { node: hosts.at(-1), hosts: hosts.slice(0, -1) };
    return fromInput(host, slotNamed(host.node, graph.inputs[link.origin_slot]?.name), hops + 1);
  }
  const node = graph.getNodeById(link.origin_id);
  const output = link.origin_slot;
  if (!node || node.mode === MUTED) return null;
  if (node.mode === BYPASSED) return fromInput({ node, hosts }, bypassSlot(node, output), hops + 1);
  if (node.subgraph) {
    const [inner] = node.subgraph.outputs[output]?.getLinks() ?? [];
    return inner ? fromLink(inner, node.subgraph, [...hosts, node], hops + 1) : null;
  }
  // A virtual node, such as Reroute, exists only in the browser and passes another link through.
  const passed = node.isVirtualNode && node.getInputLink(output);
  return passed ? fromLink(passed, graph, hosts, hops + 1) : { node, hosts, output };
}

/**
 * Finds what feeds an input, following Reroutes, bypassed nodes and subgraph boundaries. Returns a
 * place with the number of its `output`, a place with the `widget` that holds the value, or null.
 */
export function sourceOf(place, slot) {
  return fromInput(place, slot, 0);
}

/** The 32-bit FNV-1a hash. `crypto.subtle` is missing where ComfyUI is served over plain HTTP. */
function hash(text) {
  let sum = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) sum = Math.imul(sum ^ text.charCodeAt(at), 0x01000193);
  return sum >>> 0;
}

function isSent(widget) {
  return widget.serialize !== false && widget.options?.serialize !== false;
}

/** The values of a node's widgets by name, also where a subgraph or a primitive node supplies one. */
export function valuesOf(place) {
  return Object.fromEntries(place.node.widgets.filter(isSent).map((widget) => {
    const source = sourceOf(place, slotNamed(place.node, widget.name));
    return [widget.name, (source?.widget ?? widget).value];
  }));
}

/** A number that changes with the values and the wiring of a node and of all the nodes before it. */
export function signatureOf(place, known = new Map()) {
  const { node } = place;
  const id = executionId(place);
  if (known.has(id)) return known.get(id);
  known.set(id, 0); // This ends the recursion if the wires form a loop.
  const inputs = new Map(node.widgets?.filter(isSent).map(({ name, value }) => [name, value]));
  for (const [slot, { name }] of (node.inputs ?? []).entries()) {
    const source = linkInto(node, slot) && sourceOf(place, slot);
    if (source?.widget) inputs.set(name, source.widget.value);
    else if (source) inputs.set(name, [signatureOf(source, known), source.output]);
  }
  const compared = [...inputs].filter(([name]) => !SEEDS.includes(name));
  known.set(id, hash(JSON.stringify([node.type, node.mode, compared])));
  return known.get(id);
}
