// The models of a workflow before and after a fit, and the proof.
import { element, sizeText } from "./text.js";

function noteOf({ warning, cause, remedy }) {
  return element(warning ? "p.note.warning" : "p.note", cause, remedy ? ` ${remedy}` : null);
}

function outcomeOf(model) {
  if (model.action === "convert") return model.format;
  if (model.action === "missing") return "missing";
  return model.bytes_after === 0 ? "baked in" : "kept";
}

/** `controlsOf` may give, for a model, a control to show as its format and one to show below it. */
export function drawFitModels(data, controlsOf = () => []) {
  const size = (bytes) => element("td.number", bytes ? sizeText(bytes) : "");
  const rows = data.models.flatMap((model) => {
    const [format, extra] = controlsOf(model);
    const isMain = model.format || model.action === "missing" || model.notes.length || !model.folder;
    const saved = model.output && data.finished ? `${model.skipped ? "Already saved" : "Saved"} as ${model.output}.` : null;
    const details = element("td", saved && element("p", saved), element("p.quiet", model.reason), ...model.notes.map(noteOf), extra);
    details.colSpan = 4;
    const name = element(isMain ? "td.name" : "td.name.quiet", isMain ? element("b", model.file) : model.file);
    const state = element(model.action === "missing" ? "td.bad" : "td", format ?? outcomeOf(model));
    const row = element(isMain ? "tr.joined" : "tr", name, size(model.bytes_before), size(model.bytes_after), state);
    return isMain ? [row, element("tr.details", details)] : [row];
  });
  const head = element("tr", element("th", "Model"), element("th.number", "Now"), element("th.number", "After"), element("th", "Format"));
  return element("table", head, ...rows);
}

export function drawFitTotals(data) {
  const tile = (label, value, note, isBad) => {
    return element("div.figure", element("small", label), element(isBad ? "b.bad" : "b", value), element("small", note));
  };
  const disks = data.disks.map(({ needed, free }) => tile("New files", sizeText(needed), `${sizeText(free)} of disk is free`, needed > free));
  return element(
    "div.figures",
    tile("All models", sizeText(data.bytes_after), `from ${sizeText(data.bytes_before)}`),
    tile("Main memory for models", sizeText(data.memory_bytes), data.bytes_after <= data.memory_bytes ? "they all fit at once" : "they do not all fit at once"),
    ...disks,
  );
}

function drawSide(title, side) {
  const memory = [`${sizeText(side.peak_ram)} of memory`, side.peak_vram && `${sizeText(side.peak_vram)} in the GPU`];
  const picture = side.picture?.startsWith("data:image/jpeg;") ? Object.assign(element("img"), { src: side.picture, alt: title }) : null;
  const costs = `${side.seconds.toFixed(1)} s, at most ${memory.filter(Boolean).join(" and ")}`;
  return element("figure", picture, element("figcaption", element("b", title), element("p.quiet", costs)));
}

function drawProof(proof) {
  const sides = [["Original", proof.before], ["Converted", proof.after]].filter(([, side]) => side);
  const likeness = proof.psnr == null ? "" : `PSNR is ${proof.psnr.toFixed(1)} dB. As a rule, the two look alike above 35, and differ in details below 25. `;
  return element(
    "section",
    element("div.pictures.proof", ...sides.map(([title, side]) => drawSide(title, side))),
    proof.why_no_before ? element("p.note", `The original does not run here: ${proof.why_no_before}`) : null,
    sides.length ? element("p.quiet", `${likeness}These are your own prompt and seed. The times include loading the models.`) : null,
  );
}

export function drawFitNotes(data) {
  return data.notes.length ? element("div.notes", ...data.notes.map(noteOf)) : null;
}

/** The parts of a fit's report, below its title. */
export function drawFit(data) {
  const { proof, deletable } = data;
  const unused = `The new workflow no longer needs ${deletable.join(", ")}. Nothing was deleted, since other workflows may.`;
  return [
    proof?.failure ? element("p.error", proof.failure, " No workflow was switched. Try other formats.") : null,
    proof ? drawProof(proof) : null,
    drawFitTotals(data),
    drawFitModels(data),
    drawFitNotes(data),
    deletable.length ? element("p.note", unused) : null,
  ];
}
