// The base station view: its components, the receivers' state, and pushes.

import { fetchSampleImage, sendMessage, sendRequest, sleep } from "./api.js";
import { $, createNote, fillReceiverSelect, fillSelect, fillTable, formatNumber } from "./dom.js";
import { getExample } from "./presets.js";
import { renderInput, renderResult } from "./results.js";

const JOB_POLL_INTERVAL_S = 0.1;
const REFRESH_INTERVAL_MS = 3000;

let components = [];
let receivers = [];
let isJobRunning = false;

const formatVersionedName = ({ name, version }) => `${name}@${version}`;
const formatComponentNames = (names) => names.join(", ") || "the base model";

function describeComponent({ fits, provides, labels }) {
  return fits ? `${provides}, ${labels.length} label${labels.length > 1 ? "s" : ""}` : "built for another model";
}

function describeReceiverState({ connected, synced, problem, desired }) {
  if (!connected) return "offline";
  return synced ? "up to date" : (problem ?? `updating to ${formatComponentNames(desired)}`);
}

function describeDelivery({ receiver, installed, symbols, airtime_s: airtimeS, whole_model: wholeModel }) {
  return (
    `${receiver} serves ${formatComponentNames(Object.keys(installed))}: ${formatNumber(symbols.total)} symbols, ` +
    `${airtimeS.toPrecision(2)} s of airtime. The whole model would take ${formatNumber(wholeModel.airtime_s)} s.`
  );
}

function describeJob({ detail, deliveries, away }) {
  return detail ?? [...deliveries.map(describeDelivery), ...away.map((name) => `${name} is updated when it reconnects.`)].join(" ");
}

async function refreshTables() {
  [components, receivers] = await Promise.all([sendRequest("station/v1/components"), sendRequest("station/v1/receivers")]);
  const componentRows = components.map((row) => [formatVersionedName(row), describeComponent(row), `${formatNumber(row.bytes / 1000)} kB`]);
  fillTable($("components"), componentRows, ["Name", "Provides", "Size"]);
  const receiverRows = receivers.map((row) => [row.name, row.connected ? formatComponentNames(row.components) : "", describeReceiverState(row)]);
  fillTable($("receivers"), receiverRows, ["Name", "Installed", "State"]);
  const compatibleNames = components.filter(({ fits }) => fits).sort((a, b) => a.bytes - b.bytes).map(formatVersionedName);
  fillSelect($("component"), compatibleNames.map((name) => [name, name]));
  fillReceiverSelect($("target"), receivers, "All receivers");
}

/** Return the nodes that display the receiver's current result for a component's task, on its example input. */
async function renderExampleResult({ provides, reads }, receiver) {
  const { text, image } = getExample(provides, reads);
  const input = {};
  if (text) input.text = text;
  if (image) input.image = await fetchSampleImage(image);
  try {
    const { result } = await sendMessage("infer", provides, { ...input, receiver, channel: "awgn", snr_db: 12, seed: 1 });
    return [...("score" in result ? await renderInput(input) : []), ...(await renderResult(result, input))];
  } catch (error) {
    const message = error.code === "unknown_task" ? `The receiver has no task ${provides}.` : error.message;
    return [...(await renderInput(input)), createNote(message)];
  }
}

/** Return the component that a rollback probably removes: the last that was pushed to a selected receiver. */
function findLastPushedComponent() {
  const names = receivers.filter(({ name }) => ["", name].includes($("target").value)).flatMap(({ desired }) => desired);
  return components.findLast(({ name }) => name === names.at(-1));
}

function setJobRunning(isRunning) {
  isJobRunning = isRunning;
  $("push").ariaDisabled = isRunning;
  $("rollback").ariaDisabled = isRunning;
}

async function runJob(route, fields, component) {
  if (isJobRunning) return;
  setJobRunning(true);
  try {
    const receiver = $("target").value;
    for (const id of ["station-error", "job", "result-after"]) $(id).replaceChildren();
    $("progress").value = 0;
    if (component) $("result-before").replaceChildren(...(await renderExampleResult(component, receiver)));
    let job = await sendRequest(`station/v1/${route}`, { ...fields, receiver, snr_db: Number($("push-snr").value) });
    while (job.state === "running") {
      $("job").textContent = job.progress ? `Sending the ${job.progress.part} to ${job.progress.receiver}` : "Queued";
      $("progress").value = job.progress?.share ?? 0;
      await sleep(JOB_POLL_INTERVAL_S);
      job = await sendRequest(`station/v1/pushes/${job.id}`);
    }
    $("progress").value = job.state === "served" ? 1 : 0;
    $("job").textContent = describeJob(job);
    if (component) $("result-after").replaceChildren(...(await renderExampleResult(component, receiver)));
    await refreshTables();
  } catch (error) {
    $("station-error").textContent = error.message;
    if (error.status === 401) $("secret").focus();
  }
  setJobRunning(false);
}

export function openStationView() {
  $("station-error").textContent = "";
  return refreshTables().catch((error) => {
    $("station-error").textContent = error.message;
  });
}

export function initializeStationView() {
  $("push-snr").oninput = () => {
    $("push-snr-value").textContent = `${$("push-snr").value} dB`;
  };
  $("push-snr").oninput();
  $("update").onsubmit = (event) => {
    event.preventDefault();
    const fields = { component: $("component").value, mode: $("mode").value, replace: $("replace").checked };
    runJob("pushes", fields, components.find((row) => formatVersionedName(row) === fields.component));
  };
  $("rollback").onclick = () => runJob("rollbacks", {}, findLastPushedComponent());
  setInterval(() => {
    if (!$("station-view").hidden) refreshTables().catch(() => {});
  }, REFRESH_INTERVAL_MS);
}
