// Decides when the views are updated: soon after an event, and on a slow timer for changes with no event.

// No event tells that a script has set a value, that a tab was renamed, or that another tab is active.
const TIMER_MS = 1000;
// Events come in bursts, such as one for each node of a workflow. One update serves the whole burst.
const BURST_MS = 20;

let refresh;
let isRequested = false;
let timer;

export function requestRefresh() {
  if (isRequested) return;
  isRequested = true;
  setTimeout(() => {
    isRequested = false;
    refresh?.();
  }, BURST_MS);
}

function followVisibility() {
  clearInterval(timer);
  if (document.hidden) return;
  timer = setInterval(requestRefresh, TIMER_MS);
  requestRefresh();
}

/** From now on, `action` is called after each request, and on the timer while the page is visible. */
export function startRefreshing(action) {
  refresh = action;
  document.addEventListener("visibilitychange", followVisibility);
  followVisibility();
}
