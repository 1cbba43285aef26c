// The title and the main figures at the top of the panel, for each kind of report.
import { counted, percent, sizeText } from "./text.js";

const SOME = 5;
const LARGE = new Intl.NumberFormat("en", {
  notation: "compact", compactDisplay: "long", maximumFractionDigits: 1,
});

function shrinking(before, after) {
  const note = `from ${sizeText(before)} (${percent(after / (before || 1), 0)})`;
  return ["Size", sizeText(after), note];
}

function whereItLoads(data) {
  const { loader, oldest_comfyui: oldest } = data;
  const newer = oldest?.startsWith("after") ? "" : " or newer";
  return [
    // A result that an earlier release stored in the browser has no verdict.
    [loader?.verdict === "loads" ? "Loads in" : "Loader", loader?.text],
    ["Needs", oldest && oldest !== "any" && `ComfyUI ${oldest}${newer}`],
    ["Faster on", data.native_gpus?.replace(/ \(SM [\d.]+\+\)/, "")],
  ];
}

/** This is no figure of the results, so it is among the details. */
function weightError({ worst, error, calibrated_runs: runs }) {
  const why = runs == null ? "" : " A calibration raises this, in order to make the results better.";
  return ["Weights", worst && `changed by ${percent(error)}, and by ${percent(worst.error)} in the worst layer.${why}`];
}

function conversion(data) {
  const { lora, output_error: measured } = data;
  const survives = lora?.survives == null ? "" : `; ${percent(lora.survives, 1)} of it survives`;
  return {
    title: data.output,
    subtitle: [data.architecture, `from ${data.input}`],
    figures: [
      shrinking(data.input_bytes, data.output_bytes),
      measured?.finished_error != null && ["Finished error", percent(measured.finished_error), measured.run_on],
      measured && measured.finished_error == null && ["One step's error", percent(measured.error), `${counted(measured.calls, "call")}, ${measured.run_on}`],
      data.kept ? null : data.backend
        ? [data.skipped ? "Checked in" : "Time", `${data.seconds.toFixed(1)} s`]
        : ["Plan only", "not written", "saving measures the error"],
    ],
    facts: [
      ...whereItLoads(data),
      weightError(data),
      ["LoRA", lora && `changes ${counted(lora.tensors, "tensor")}${survives}`],
    ],
    layers: data.tensors,
  };
}

function inspection(data) {
  return {
    title: data.path,
    subtitle: [data.architecture ?? "unknown architecture", data.container, ...data.conventions],
    figures: [
      ["Size", sizeText(data.bytes), counted(data.files.length, "file")],
      ["Weights", LARGE.format(data.parameters), counted(data.tensors, "tensor")],
    ],
    facts: [
      ...whereItLoads(data),
      ["Calibrated", data.calibrated_runs != null && `on ${counted(data.calibrated_runs, "run")}`],
      ["Could be", data.choices.map((one) => `${one.format} ${sizeText(one.bytes)}`).join(", ")],
      ["Recommended", data.recommendation?.reason],
      ["Could save", data.savings?.length && `${data.savings.join("; ")}. Use dtype and drop_unused, under More inputs on Save Model.`],
    ],
    layers: data.layers,
  };
}

function comparison(data) {
  const some = (names) =>
    names.slice(0, SOME).join(", ") + (names.length > SOME ? ` and ${names.length - SOME} more` : "");
  const differing = data.tensors.filter((tensor) => tensor.error).length;
  return {
    title: data.b,
    subtitle: [`against ${data.a}`],
    figures: [
      shrinking(data.bytes_a, data.bytes_b),
      ["Weight error", percent(data.error), "where they differ"],
      ["Differing", counted(differing, "tensor"), `of ${data.tensors.length.toLocaleString("en")}`],
    ],
    facts: [
      ["Only in a", some(data.only_in_a)],
      ["Only in b", some(data.only_in_b)],
      ["Mismatched", some(data.mismatched)],
    ],
    layers: data.tensors.map((tensor) => ({
      ...tensor,
      format: tensor.format_b,
      source_format: tensor.format_a,
      error: tensor.error || null,
    })),
  };
}

function measurement(data) {
  const seconds = data.reference_seconds_per_step;
  return {
    title: data.runs ? "Error of the finished result" : "One step's error, a quick estimate",
    subtitle: [data.runs ? counted(data.runs, "run") : counted(data.calls, "call"), data.run_on],
    figures: [],
    facts: [["Reference", seconds != null && `${seconds.toPrecision(3)} s a step`]],
    candidates: data.candidates,
  };
}

function batch(data) {
  return {
    title: `${counted(data.outputs.length, "file")} made with weightpress`,
    subtitle: [...new Set(data.outputs.map((output) => output.architecture))],
    figures: [],
    facts: data.failures.map((failure) => ["Failed", `${failure.job}: ${failure.cause}`]),
    outputs: data.outputs,
  };
}

export function summaryOf(data) {
  return { conversion, inspection, comparison, measurement, batch }[data.kind](data);
}
