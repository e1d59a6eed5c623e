// The sample images, example inputs and channel presets.

import { sendRequest } from "./api.js";

export const presets = await sendRequest("presets");

/** Return the example input of a task, or else of the base task that it reads. */
export function getExample(taskName, baseTaskName) {
  return presets.examples[taskName] ?? presets.examples[baseTaskName] ?? presets.examples[""];
}
