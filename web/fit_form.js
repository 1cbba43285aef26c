// The plan in the dialog Fit this workflow to my PC, with the controls that change it.
import { drawFitModels, drawFitNotes, drawFitTotals } from "./report/fit.js";
import { button, counted, element, sizeText } from "./report/text.js";

function tick(label, checked, onChange, disabled = false) {
  const box = Object.assign(element("input"), { type: "checkbox", checked, disabled, onchange: () => onChange(box.checked) });
  return element("label.tick", box, element("span", ...label));
}

export class FitForm {
  /** `onChange` is called whenever `settings` has changed. */
  constructor(onChange) {
    this.settings = { gpu: "", ram: "", size: "", prompts: "", calibrates: false, proves: false, choices: {} };
    this.onChange = onChange;
    this.fields = {};
    const machine = [["gpu", "GPU", "this PC's"], ["ram", "Main memory", "this PC's"], ["size", "All models at most", "such as 30GB"]];
    // These are made once, so that a new plan does not lose what is being typed.
    this.machine = element("div.fields", ...machine.map(([name, label, hint]) => this.field("input", name, label, hint)));
    const prompts = this.field("textarea", "prompts", "", "At least four, one to a line. Leave it empty for the built-in ones.");
    this.prompts = element("details", element("summary", "Calibrate on my own prompts"), prompts);
  }

  field(kind, name, label, placeholder) {
    const input = Object.assign(element(kind), { placeholder, name, onchange: () => this.change({ [name]: input.value }) });
    this.fields[name] = input;
    return element("label", element("small.quiet", label), input);
  }

  change(changes) {
    Object.assign(this.settings, changes);
    this.onChange();
  }

  choose(model, choice) {
    const { choices } = this.settings;
    this.change({ choices: { ...choices, [model.label]: { ...choices[model.label], ...choice } } });
  }

  controlsOf(model) {
    if (!model.formats.length) return [];
    const chosen = this.settings.choices[model.label]?.format ?? "";
    const best = chosen ? "recommended" : `★ ${model.action === "convert" ? model.format : "keep"}`;
    const options = [new Option(best, ""), ...["keep", ...model.formats].map((format) => new Option(format, format))];
    const list = Object.assign(element("select", ...options), { value: chosen, ariaLabel: `Format of ${model.file}` });
    list.onchange = () => this.choose(model, { format: list.value || null });
    const label = [`Bake ${counted(model.bakeable.length, "LoRA")} in`, element("span.quiet", `: ${model.bakeable.join(", ")}`)];
    const canBake = model.bakeable.length && chosen !== "keep";
    return [list, canBake ? tick(label, model.baked_loras.length > 0, (bakes) => this.choose(model, { bakes })) : null];
  }

  smallerSet({ smaller_bytes: bytes }) {
    const use = () => this.change({ size: (this.fields.size.value = `${(bytes / 1e9).toFixed(2)}GB`) });
    return bytes && element("p", button("use", `Use a smaller set of ${sizeText(bytes)}`, use), " It has more error.");
  }

  ticks(plan) {
    const { calibrates, proves } = this.settings;
    const why = plan.why_not_sampled;
    const label = (title, text, time) => [element("b", title), ` ${text} `, element("span.quiet", why ?? `Takes ${time}.`)];
    const calibrate = label("Calibrate", "for less error at nearly the same size.", plan.calibrating_takes);
    const prove = label("Prove", "it with pictures of before and after.", plan.proving_takes);
    return element(
      "div.ticks",
      tick(calibrate, calibrates, (on) => this.change({ calibrates: on, proves: on || proves }), Boolean(why)),
      tick(prove, proves, (on) => this.change({ proves: on }), Boolean(why)),
    );
  }

  /** The dialog's body for a plan, or for the error that took its place. */
  draw(plan) {
    const prompts = this.settings.calibrates ? this.prompts : null;
    if (plan.error) {
      const reset = button("use", "Undo my choices of formats", () => this.change({ choices: {} }));
      return [element("p.error", plan.error), Object.keys(this.settings.choices).length ? element("p", reset) : null, this.machine, prompts];
    }
    if (!plan.models.length) return [element("p.note", "This workflow loads no model. Open the one that you want to run, and try again.")];
    return [
      element("p", `For ${plan.machine}. Your workflow and your files stay as they are.`),
      drawFitTotals(plan),
      drawFitModels(plan, (model) => this.controlsOf(model)),
      drawFitNotes(plan),
      this.smallerSet(plan),
      this.machine,
      prompts,
    ];
  }
}
