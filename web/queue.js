// Queues a prompt that is not the open workflow's, and waits for its end.
import { api } from "../../scripts/api.js";

const POLL_MS = 500;

/** Resolves to the outputs by node id. It rejects with the reason if the run fails or is cancelled. */
export async function runPrompt(prompt) {
  const body = JSON.stringify({ prompt, client_id: api.clientId });
  const queued = await (await api.fetchApi("/prompt", { method: "POST", body })).json();
  if (queued.error) throw new Error(Object.values(queued.node_errors ?? {})[0]?.errors[0]?.details ?? queued.error.message);
  // The server sends no event if a waiting prompt is deleted, so its queue and history are asked.
  for (;;) {
    const queue = await (await api.fetchApi("/queue")).json();
    if (![...queue.queue_running, ...queue.queue_pending].some((item) => item[1] === queued.prompt_id)) break;
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  const entry = (await (await api.fetchApi(`/history/${queued.prompt_id}`)).json())[queued.prompt_id];
  if (entry?.status.status_str === "success") return entry.outputs;
  const failure = entry?.status.messages.find(([kind]) => kind === "execution_error");
  throw new Error(failure?.[1].exception_message.trim() ?? "It was cancelled.");
}
