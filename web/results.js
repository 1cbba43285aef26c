// The latest result of each node in each workflow, and whether it may be out of date.
//
// A workflow is named by the path of its tab, because two tabs can hold graphs with the same id.
// A node is named by a string that is unique within a workflow.
import { requestRefresh } from "./refresh.js";
import { recall, remember, renameKeys } from "./store.js";

/** An entry has a `result`, whether it is `restored` from storage, and whether the last run `failed`. */
const entries = new Map();

function prefixOf(workflow) {
  return `${workflow}\n`;
}

function entryOf(workflow, node) {
  const key = prefixOf(workflow) + node;
  if (!entries.has(key)) entries.set(key, {});
  return entries.get(key);
}

async function restore(entry, key, legacyKey) {
  entry.recalled = true;
  const result = (await recall(key)) ?? (await recall(legacyKey));
  if (!result || entry.result) return;
  Object.assign(entry, { result, restored: true });
  requestRefresh();
}

/**
 * Returns a node's entry. If it has no result, the first call starts loading one from storage.
 * `legacyKey` is the key under which version 0.1.0 stored the node's result.
 */
export function lookUp(workflow, node, legacyKey) {
  const entry = entryOf(workflow, node);
  if (!entry.result && !entry.recalled) restore(entry, prefixOf(workflow) + node, legacyKey);
  return entry;
}

/** A result has the `report`'s JSON or a `text`, and the `signature` of its inputs. Resolves when it is stored. */
export function setResult(workflow, node, result) {
  const key = prefixOf(workflow) + node;
  entries.set(key, { result: { ...result, time: Date.now() } });
  return remember(key, result);
}

/** `error` is the message of one of our own nodes, if that is what stopped the run. */
export function markFailed(workflow, node, error, errorSignature) {
  Object.assign(entryOf(workflow, node), { failed: true, error, errorSignature });
}

/** Marks the node's result as current if it came from the inputs that the server has cached. */
export function markCached(workflow, node, signature) {
  const entry = entryOf(workflow, node);
  entry.cached = true;
  if (!entry.result || entry.result.signature === signature) Object.assign(entry, { restored: false, failed: false, error: undefined });
}

export function moveResults(oldPath, newPath) {
  const [from, to] = [prefixOf(oldPath), prefixOf(newPath)];
  for (const [key, entry] of [...entries].filter(([key]) => key.startsWith(from))) {
    entries.delete(key);
    entries.set(to + key.slice(from.length), entry);
  }
  renameKeys(from, to);
}
