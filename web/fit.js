// The command Fit this workflow to my PC: its plan, its run and its result.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";
import { openDialog } from "./dialog.js";
import { FitForm } from "./fit_form.js";
import { Cancelled, ask, runPrompt } from "./queue.js";
import { drawFit } from "./report/fit.js";
import { button, element } from "./report/text.js";

const TITLE = "Fit this workflow to my PC";
const COMMAND = "Weightpress.Fit";
let openFit = null;

class Fit {
  constructor() {
    this.dialog = openDialog(TITLE, () => this.mayClose());
    this.form = new FitForm(() => this.plan());
    this.dialog.show([element("p", "Reading the models…")], []);
  }

  async open() {
    const { workflow, output } = await app.graphToPrompt();
    this.source = { workflow, prompt: output };
    this.name = app.extensionManager.workflow.activeWorkflow?.filename ?? "Workflow";
    await this.plan();
  }

  mayClose() {
    if (this.stopper) return false; // Only Cancel ends a run, so that none goes on unseen.
    openFit = null;
    return true;
  }

  async plan(message) {
    const request = (this.request = { ...this.source, ...this.form.settings });
    const plan = await ask("/weightpress/fit/plan", request);
    if (request !== this.request || this.stopper) return;
    const hasWork = plan.models?.some((model) => model.action === "convert");
    const lacksRoom = plan.disks?.some(({ needed, free }) => needed > free);
    const start = Object.assign(button("main", "Start", () => this.run()), { disabled: !hasWork || lacksRoom });
    const verdict = lacksRoom ? element("p.bad", "Free some disk space first.") : element("p", plan.models?.length ? "There is nothing to convert." : "");
    this.dialog.show([message, ...this.form.draw(plan)], [hasWork && !lacksRoom ? this.form.ticks(plan) : verdict, start]);
  }

  async run() {
    this.stopper = new AbortController();
    const [label, bar] = [element("p", "Starting…"), element("progress")];
    const showProgress = ({ detail }) => Object.assign(bar, { max: detail.max, value: detail.value });
    label.role = "status";
    this.dialog.show([label, bar], [element("p.quiet", "Finished work is kept if you cancel."), button("cancel", "Cancel", () => this.stopper.abort())]);
    api.addEventListener("progress", showProgress);
    let step = await ask("/weightpress/fit/start", { ...this.source, ...this.form.settings });
    while (step.prompt) {
      label.textContent = step.label;
      bar.removeAttribute("value");
      step = await this.runStep(step);
    }
    api.removeEventListener("progress", showProgress);
    this.stopper = null;
    if (step.report) await this.finish(step);
    else await this.plan(element(step.error ? "p.error" : "p.note", step.error ?? "It was cancelled. Start goes on where it stopped."));
  }

  /** Resolves to the next step, or to an empty one after Cancel. */
  async runStep({ fit, prompt, may_fail: isQuiet }) {
    try {
      const outputs = await runPrompt(prompt, { signal: this.stopper.signal, isQuiet });
      return await ask("/weightpress/fit/advance", { fit, outputs });
    } catch (error) {
      return error instanceof Cancelled ? {} : ask("/weightpress/fit/advance", { fit, failure: error.message });
    }
  }

  async finish({ fit, report, workflow }) {
    const name = `${this.name} (fit)`;
    if (workflow) {
      await app.refreshComboInNodes();
      delete workflow.id; // The frontend then gives the new workflow an id of its own.
      await app.loadGraphData(workflow, true, true, name);
    }
    const done = workflow && element("p.note.outcome", element("b", `Done. The new workflow is open as "${name}".`), "Run it as usual, and save it to keep it.");
    const saving = element("div", button("save", "Save report", () => download(fit, false)), " ", button("save", "Save for a model card", () => download(fit, true)));
    const last = workflow ? button("main", "Close", this.dialog.close) : button("main", "Back", () => this.plan());
    this.dialog.show([done, ...drawFit(report)], [saving, last]);
  }
}

async function download(fit, markdown) {
  const { files = {} } = await ask("/weightpress/fit/report_files", { fit, markdown });
  for (const [name, data] of Object.entries(files)) {
    Object.assign(element("a"), { href: `data:application/octet-stream;base64,${data}`, download: name }).click();
  }
}

function showFit() {
  openFit?.dialog.close();
  if (openFit) return;
  const fit = (openFit = new Fit());
  fit.open().catch((error) => fit.dialog.show([element("p.error", `The workflow cannot be read: ${error.message}`)], []));
}

app.registerExtension({
  name: "weightpress.fit",
  commands: [{ id: COMMAND, label: TITLE, icon: "pi pi-bolt", function: showFit }],
  menuCommands: [{ path: ["weightpress"], commands: [COMMAND] }],
  actionBarButtons: [{ icon: "pi pi-bolt", label: "Fit to my PC", tooltip: TITLE, onClick: showFit }],
  getCanvasMenuItems: () => [null, { content: TITLE, callback: showFit }],
});
