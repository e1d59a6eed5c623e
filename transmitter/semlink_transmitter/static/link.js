// The link view: one message, sent again whenever a control changes.

import { fetchSampleImage, formatCurlCommand, sendMessage, sendRequest, sleep } from "./api.js";
import { $, coalesceCalls, createElement, createNote, fillReceiverSelect, fillSelect, fillTable, formatNumber } from "./dom.js";
import { getExample, presets } from "./presets.js";
import { drawConstellation, drawToCanvas, loadImage, renderInput, renderResult } from "./results.js";

const MAX_DOWNSCALED_SIDE = 512;
const CONSTELLATION_POINT_COUNT = 600;
const RETRY_DELAY_MS = 2000;

let tasks;
let rateSteps;
let selectedFile;
let retryTimer;
let seed = 1;
const isUserInput = { text: false, image: false }; // A change of task keeps the user's own inputs.

const getSelectedTask = () => tasks.find((task) => task.name === $("task").value);

function formatRate(rate, isInteger) {
  const denominator = Math.round(1 / rate);
  return isInteger || Math.abs(1 / rate - denominator) > 1e-6 ? String(rate) : `1/${denominator}`;
}

/** Return the slider's rates as [request string, value]: about three per octave, with the limits and the default. */
function buildRateSteps({ lowest, highest, default: defaultRate }) {
  const isInteger = lowest >= 1;
  const integers = Array.from({ length: 60 }, (_, step) => Math.round(2 ** Math.floor(step / 3) * [1, 1.25, 1.5][step % 3]));
  const candidates = [lowest, defaultRate, highest, ...integers.map((integer) => (isInteger ? integer : 1 / integer))];
  const rates = candidates.filter((rate) => rate >= lowest && rate <= highest);
  return [...new Map(rates.map((rate) => [formatRate(rate, isInteger), rate]))].sort((a, b) => a[1] - b[1]);
}

function applySelectedTask() {
  const { inputs, rates, name, reads } = getSelectedTask();
  const example = getExample(name, reads);
  rateSteps = buildRateSteps(rates);
  $("rate").max = rateSteps.length - 1;
  $("rate").value = rateSteps.findIndex(([, rate]) => Math.abs(rate - rates.default) < 1e-9);
  for (const input of ["text", "image"]) $(`${input}-input`).hidden = !inputs.includes(input);
  if (!isUserInput.text) $("text").value = example.text ?? "";
  if (!isUserInput.image && example.image) selectSample(example.image);
}

function selectSample(path) {
  if (path) selectedFile = fetchSampleImage(path);
  if (selectedFile !== $("file").files[0]) $("file").value = ""; // Otherwise selecting that file again fires no event.
  for (const button of $("samples").children) button.setAttribute("aria-pressed", button.value === path);
}

function selectFile(file) {
  if (!file) return;
  selectedFile = file;
  isUserInput.image = true;
  selectSample("");
  if (tasks && !getSelectedTask().inputs.includes("image")) {
    $("task").value = (tasks.find(({ inputs }) => inputs.join() === "image") ?? getSelectedTask()).name;
    applySelectedTask();
  }
  updateView();
}

async function prepareImageFile() {
  const file = await selectedFile;
  const image = $("downscale").checked && (await loadImage(file, ""));
  const scale = image ? MAX_DOWNSCALED_SIDE / Math.max(image.naturalWidth, image.naturalHeight) : 1;
  if (scale >= 1) return file;
  const size = [image.naturalWidth, image.naturalHeight].map((side) => Math.max(1, Math.round(side * scale)));
  const { canvas } = drawToCanvas(image, ...size);
  return new File([await new Promise((resolve) => canvas.toBlob(resolve))], "downscaled.png");
}

async function buildMessage() {
  const { name, inputs } = getSelectedTask();
  const fields = { ...presets.channels[$("channel").value], snr_db: $("snr").value, rate: rateSteps[$("rate").value][0], seed };
  if ($("receiver").value) fields.receiver = $("receiver").value;
  if (inputs.includes("text")) fields.text = $("text").value;
  if (inputs.includes("image")) fields.image = await prepareImageFile();
  return { taskName: name, fields };
}

function showLinkReport({ link, timing_ms: hopTimesMs, constellation }, totalMs) {
  const radii = constellation.received.concat(constellation.sent).map(([x, y]) => Math.hypot(x, y)).sort((a, b) => a - b);
  const axisLimit = Math.max(2, 1.15 * radii[Math.floor(0.98 * radii.length)]);
  drawConstellation($("sent-symbols"), constellation.sent, axisLimit);
  drawConstellation($("received-symbols"), constellation.received, axisLimit);
  const counts = Object.entries({ ...link.symbols, "time slots": link.time_slots });
  fillTable($("symbol-counts"), counts.map(([part, count]) => [part === "side" ? "side information" : part, formatNumber(count)]));
  const overheadMs = totalMs - hopTimesMs.encode - hopTimesMs.channel - hopTimesMs.decode;
  const timesMs = { ...hopTimesMs, "browser, networks, queues": overheadMs, total: totalMs };
  fillTable($("timing"), Object.entries(timesMs).map(([hop, timeMs]) => [hop, timeMs.toFixed(1)]));
}

function showCurlCommand(taskName, fields) {
  $("curl").textContent = formatCurlCommand(taskName, fields);
  URL.revokeObjectURL($("download").href);
  $("download").hidden = !fields.image;
  if (fields.image) {
    $("download").href = URL.createObjectURL(fields.image);
    $("download").download = fields.image.name;
  }
}

const updateSemanticResult = coalesceCalls(async (isStale) => {
  $("semantic").ariaBusy = true;
  $("digital").ariaBusy = true;
  try {
    const { taskName, fields } = await buildMessage();
    $("sent").replaceChildren(...(await renderInput(fields)));
    showCurlCommand(taskName, fields);
    const startTime = performance.now();
    const response = await sendMessage("infer", taskName, { ...fields, constellation: CONSTELLATION_POINT_COUNT });
    showLinkReport(response, performance.now() - startTime);
    $("semantic").replaceChildren(...(await renderResult(response.result, fields)));
    $("link-error").textContent = "";
    if (!isStale()) updateDigitalResult();
  } catch (error) {
    $("link-error").textContent = error.message;
    for (const id of ["semantic", "digital", "sent-symbols", "received-symbols", "symbol-counts", "timing"]) $(id).replaceChildren();
    $("digital").ariaBusy = false;
  }
  $("semantic").ariaBusy = isStale();
});

const updateDigitalResult = coalesceCalls(async (isStale) => {
  $("digital").ariaBusy = true;
  let nodes;
  try {
    const { taskName, fields } = await buildMessage();
    const { result, lost, coding, bits } = await sendMessage("digital", taskName, { ...fields, ...JSON.parse($("coding").value) });
    const codingText = coding.modulation ? `${coding.code} at rate ${coding.code_rate}, ${coding.modulation}` : "no code fits";
    nodes = result ? await renderResult(result, fields) : [];
    if (lost) nodes.push(createElement("p", { className: "lost" }, `Lost: ${lost}`));
    nodes.push(createNote(`${coding.source}, ${codingText}: a payload of up to ${formatNumber(bits)} bits`));
  } catch (error) {
    if (error.status === 429) return sleep(1).then(() => void updateDigitalResult());
    nodes = [createNote(error.message)];
  }
  if (isStale() || $("link-error").textContent) return;
  $("digital").replaceChildren(...nodes);
  $("digital").ariaBusy = $("semantic").ariaBusy;
});

function updateView() {
  if (!tasks) return;
  const labels = { snr: `${$("snr").value} dB`, rate: `${rateSteps[$("rate").value][0]} symbols per ${getSelectedTask().rate_unit}` };
  for (const [id, label] of Object.entries(labels)) {
    $(`${id}-value`).textContent = label;
    $(id).ariaValueText = label;
  }
  updateSemanticResult();
}

/** Fetch the receiver's tasks, which a push may have changed, and send the message. */
export async function openLinkView() {
  try {
    sendRequest("station/v1/receivers").then(
      (receivers) => fillReceiverSelect($("receiver"), receivers, "Default"),
      () => {}, // The link works without a base station.
    );
    const previousTaskName = $("task").value;
    tasks = await sendRequest(`v1/tasks?receiver=${encodeURIComponent($("receiver").value)}`);
    fillSelect($("task"), tasks.map(({ name }) => [name, name]));
    if (!previousTaskName && tasks.some(({ name }) => name === "image")) $("task").value = "image";
    if ($("task").value !== previousTaskName) applySelectedTask();
    updateView();
  } catch (error) {
    $("link-error").textContent = error.message;
    clearTimeout(retryTimer);
    if (error.status !== 401) retryTimer = setTimeout(openLinkView, RETRY_DELAY_MS);
  }
}

export function initializeLinkView() {
  fillSelect($("channel"), Object.keys(presets.channels).map((label) => [label, label]));
  for (const path of presets.images) {
    const thumbnail = createElement("img", { src: `samples/${path}`, alt: path });
    const button = createElement("button", { type: "button", value: path }, thumbnail);
    button.onclick = () => {
      isUserInput.image = true;
      selectSample(path);
      updateView();
    };
    $("samples").append(button);
  }
  $("controls").oninput = ({ target }) => {
    if (target.id === "receiver") return openLinkView();
    if (!tasks) return;
    if (target.id === "file") return selectFile(target.files[0]);
    if (target.id === "coding") return updateDigitalResult();
    if (target.id === "task") applySelectedTask();
    if (target.id === "text") isUserInput.text = true;
    updateView();
  };
  $("reseed").onclick = () => {
    seed += 1;
    updateView();
  };
  $("link-view").ondragover = (event) => event.preventDefault();
  $("link-view").ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    selectFile(event.dataTransfer.files[0]);
  };
}
