// The title and the main figures at the top of the panel, for each kind of report.
import { errorInWords } from "./outcome.js";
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
    ["Native on", data.native_gpus],
  ];
}

function calibration({ calibrated_runs: runs, native_gpus: isQuantized, error }) {
  if (runs == null) return ["Calibrated", runs === null && isQuantized && "no"];
  const why = ". That raises the weights' error, in order to lower the output's. Measure Checkpoints shows that one.";
  return ["Calibrated", `on ${counted(runs, "run")}${error == null ? "" : why}`];
}

function conversion(data) {
  const { lora, worst, output_error: measured } = data;
  const survives = lora?.survives == null ? "" : `; ${percent(lora.survives, 1)} of it survives`;
  return {
    title: data.output,
    subtitle: [data.architecture, `from ${data.input}`],
    figures: [
      shrinking(data.input_bytes, data.output_bytes),
      measured?.finished_error != null && ["Finished error", percent(measured.finished_error), measured.run_on],
      measured && ["One step's error", percent(measured.error), `${counted(measured.calls, "call")}, ${measured.run_on}`],
      worst && ["Weight error", percent(data.error), `worst layer ${percent(worst.error)}`],
      data.kept ? null : data.backend
        ? [data.skipped ? "Checked in" : "Time", `${data.seconds.toFixed(1)} s`, data.backend]
        : ["Plan only", "not written", "saving measures the error"],
    ],
    facts: [
      ...whereItLoads(data),
      ["Error", errorInWords(data)],
      calibration(data),
      ["LoRA", lora && `changes ${counted(lora.tensors, "tensor")}${survives}`],
    ],
    layers: data.tensors,
  };
}

function inspection(data) {
  const problems = data.problems.length;
  return {
    title: data.path,
    subtitle: [data.architecture ?? "unknown architecture", data.container, ...data.conventions],
    figures: [
      ["Size", sizeText(data.bytes), counted(data.files.length, "file")],
      ["Weights", LARGE.format(data.parameters), counted(data.tensors, "tensor")],
      ["Problems", problems ? String(problems) : "none", problems ? "see below" : data.without_problems?.replace(/^none /, "")],
    ],
    facts: [
      ...whereItLoads(data),
      ["Calibrated", data.calibrated_runs != null && `on ${counted(data.calibrated_runs, "run")}`],
      ["Could be", data.choices.map((one) => `${one.format} ${sizeText(one.bytes)}`).join(", ")],
      ["Recommended", data.recommendation?.reason],
      ["Could save", data.savings?.length && `${data.savings.join("; ")}. Use dtype and drop_unused on Save Safetensors.`],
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
