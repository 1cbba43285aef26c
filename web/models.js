// The command that shows all models in ComfyUI's folders, with a button to repair each faulty one.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";
import { runPrompt } from "./queue.js";
import { drawModels } from "./report/models.js";
import { show } from "./report/panel.js";
import { button, element } from "./report/text.js";

const COMMAND = "Weightpress.InspectModels";

/** Runs Load Checkpoint into Save Safetensors, which writes a new file. Resolves to what it says. */
async function repair(name) {
  const outputs = await runPrompt({
    weightpress_load: { class_type: "LoadCheckpointFP8", inputs: { ckpt_name: name } },
    weightpress_repair: {
      class_type: "SaveSafetensors",
      inputs: { checkpoint: ["weightpress_load", 0], filename: "", folder: "auto", overwrite: false },
    },
  });
  const { saved } = JSON.parse(outputs.weightpress_repair.weightpress[0]);
  if (!saved) return "There was nothing to mend.";
  app.refreshComboInNodes();
  return `Saved as ${saved.name}. The old file is still there.`;
}

async function inspectModels() {
  const host = document.createElement("div");
  const dialog = document.body.appendChild(element("dialog.weightpress-models", host));
  dialog.ariaLabel = "All models";
  dialog.style.cssText = "width: min(90vw, 1200px); max-height: 85vh; padding: 0; border: 0; border-radius: 6px";
  dialog.onclose = () => dialog.remove();
  dialog.onkeydown = (event) => event.stopPropagation(); // The canvas would take keys as its shortcuts.
  const draw = (...content) => {
    const header = element("header", element("h2", "All models"), button("close", "Close", () => dialog.close()));
    show(host, element("div.panel", header, ...content));
  };
  draw(element("p.quiet", "Reading the headers. Files that look like copies are read whole, which can take minutes."));
  dialog.showModal();
  try {
    const response = await api.fetchApi("/weightpress/models", { method: "POST" });
    if (!response.ok) throw new Error(response.statusText);
    draw(...drawModels(await response.json(), repair));
  } catch (error) {
    draw(element("p.error", `The models could not be listed: ${error.message}`));
  }
}

app.registerExtension({
  name: "weightpress.models",
  commands: [{ id: COMMAND, label: "Inspect all models", icon: "pi pi-search", function: inspectModels }],
  menuCommands: [{ path: ["weightpress"], commands: [COMMAND] }],
});
