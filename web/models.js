// The command that shows all models in ComfyUI's folders, with a button to repair each faulty one.
import { app } from "../../scripts/app.js";
import { openDialog } from "./dialog.js";
import { ask, runPrompt } from "./queue.js";
import { drawModels } from "./report/models.js";
import { element } from "./report/text.js";

const COMMAND = "Weightpress.InspectModels";

/** Runs Load Checkpoint into Save Model, which writes a new file. Resolves to what it says. */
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
  const dialog = openDialog("All models", () => true, 1200);
  dialog.show([element("p.quiet", "Reading the headers. Files that look like copies are read whole, which can take minutes.")], []);
  const listing = await ask("/weightpress/models", {});
  dialog.show(listing.error ? [element("p.error", listing.error)] : drawModels(listing, repair), []);
}

app.registerExtension({
  name: "weightpress.models",
  commands: [{ id: COMMAND, label: "Inspect all models", icon: "pi pi-search", function: inspectModels }],
  menuCommands: [{ path: ["weightpress"], commands: [COMMAND] }],
});
