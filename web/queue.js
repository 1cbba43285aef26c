// Asks the pack's routes, and runs prompts that are not the open workflow's.
import { api } from "../../scripts/api.js";

const POLL_MS = 250;

export class Cancelled extends Error {}

function post(route, data) {
  return api.fetchApi(route, { method: "POST", body: JSON.stringify(data) });
}

/** Resolves to a route's answer, which has the key `error` if something went wrong. */
export async function ask(route, request) {
  try {
    const response = await post(route, request);
    return response.ok ? await response.json() : { error: `ComfyUI could not answer (status ${response.status}). Its log may say why.` };
  } catch {
    return { error: "ComfyUI does not answer. When it runs again, start again: finished work is kept." };
  }
}

/**
 * Resolves to the outputs by node id. It rejects with the reason if the run fails, and with `Cancelled`
 * after `signal` or ComfyUI's own Cancel. ComfyUI shows no error of its own for a quiet prompt.
 */
export async function runPrompt(prompt, { signal, isQuiet } = {}) {
  if (signal?.aborted) throw new Cancelled("It was cancelled.");
  const queued = await (await post("/prompt", { prompt, client_id: isQuiet ? undefined : api.clientId })).json();
  // ComfyUI runs the valid part of a prompt, which here may be only a step of ours.
  if (queued.error || Object.keys(queued.node_errors ?? {}).length) {
    const [first] = Object.values(queued.node_errors ?? {})[0]?.errors ?? [queued.error];
    throw new Error([first.message, first.details?.slice(0, 200)].filter(Boolean).join(": "));
  }
  const id = queued.prompt_id;
  // The server sends no event if a waiting prompt is deleted, so its queue and history are asked.
  for (;;) {
    if (signal?.aborted) await Promise.all([post("/queue", { delete: [id] }), post("/interrupt", { prompt_id: id })]);
    const queue = await (await api.fetchApi("/queue")).json();
    if (![...queue.queue_running, ...queue.queue_pending].some((item) => item[1] === id)) break;
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  const entry = (await (await api.fetchApi(`/history/${id}`)).json())[id];
  if (entry?.status.status_str === "success") return entry.outputs;
  const [, failure] = entry?.status.messages.find(([kind]) => kind === "execution_error") ?? [];
  if (!failure) throw new Cancelled("It was cancelled.");
  const message = failure.exception_message.trim();
  throw new Error(failure.node_type.startsWith("Weightpress") ? message : `${failure.node_type}: ${message}`);
}
