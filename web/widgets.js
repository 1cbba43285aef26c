// Changes a node's widgets, and notices when the user does.
import { app } from "../../scripts/app.js";
import { requestRefresh } from "./refresh.js";

/** Sets a value as if the user had typed it, so that Undo takes it back. */
export function setWidget(node, widget, value) {
  widget.value = value;
  widget.callback?.(value);
  node.graph.setDirtyCanvas(true, true);
  app.extensionManager.workflow.activeWorkflow?.changeTracker?.captureCanvasState();
  requestRefresh();
}

/** Updates the views as the user types. `graphChanged` comes only when a text box loses the focus. */
export function watchWidgets(node) {
  for (const widget of node.widgets ?? []) {
    const callback = widget.callback;
    widget.callback = function (...values) {
      requestRefresh();
      return callback?.apply(this, values);
    };
  }
}
