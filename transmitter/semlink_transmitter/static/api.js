// Requests to the transmitter, and through its proxy to the base station.

import { $ } from "./dom.js";

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

/** Send a GET, or a POST of a form or JSON. An error response is thrown with its `detail`, `code` and `status`. */
export async function sendRequest(path, body) {
  const secret = sessionStorage.getItem("secret");
  const options = { headers: secret ? { Authorization: `Bearer ${secret}` } : {} };
  if (body) {
    options.method = "POST";
    options.body = body instanceof FormData ? body : JSON.stringify(body);
  }
  const response = await fetch(path, options).catch(() => {
    throw new Error("The transmitter is unreachable.");
  });
  if (response.ok) return response.headers.get("content-type").includes("json") ? response.json() : response.blob();
  if (response.status === 401) $("access").hidden = false;
  const { detail, code } = await response.json().catch(() => ({ detail: response.statusText }));
  throw Object.assign(new Error(detail), { code, status: response.status });
}

/** Send a message. Its text is sent as a file, because a form field would normalize its line endings. */
export function sendMessage(route, taskName, fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, name === "text" ? new Blob([value]) : value);
  return sendRequest(`v1/${route}/${encodeURIComponent(taskName)}`, form);
}

export async function fetchSampleImage(path) {
  return new File([await sendRequest(`samples/${path}`)], path.split("/").pop());
}

export function formatCurlCommand(taskName, fields) {
  const quoteArgument = (argument) => `'${argument.replaceAll("'", "'\\''")}'`;
  const options = Object.entries(fields).map(([name, value]) =>
    value instanceof File
      ? `-F ${quoteArgument(`${name}=@"${value.name.replace(/["\\]/g, "\\$&")}"`)}`
      : `--form-string ${quoteArgument(`${name}=${value}`)}`,
  );
  if (sessionStorage.getItem("secret")) options.push('-H "X-API-Key: $SEMLINK_API_KEY"');
  return [`curl -sS ${quoteArgument(new URL(`v1/infer/${taskName}`, location.href).href)}`, ...options].join(" ");
}
