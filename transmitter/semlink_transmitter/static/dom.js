// DOM helpers. Strings become text nodes only, so user input and model output are never parsed as markup.

export const $ = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const createNote = (...children) => createElement("p", { className: "note" }, ...children);
export const formatNumber = (value, digitCount = 0) => value.toLocaleString("en", { maximumFractionDigits: digitCount });

/** Replace the table's rows. Without `headings`, the last column is aligned as numbers. */
export function fillTable(table, rows, headings) {
  const createRow = (cells, tag) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  table.className = headings ? "" : "numbers";
  table.replaceChildren(...(headings ? [createRow(headings, "th")] : []), ...rows.map((cells) => createRow(cells, "td")));
  return table;
}

/** Replace the [value, label] options, and keep the selection if it is still among them. */
export function fillSelect(select, options) {
  const selectedValue = select.value;
  const currentOptions = [...select.options].map((option) => [option.value, option.text]);
  if (JSON.stringify(currentOptions) === JSON.stringify(options)) return;
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => value === selectedValue)) select.value = selectedValue;
}

/** Fill `select` with the distinct names of `receivers`, after an option with an empty value. */
export function fillReceiverSelect(select, receivers, defaultLabel) {
  const names = [...new Set(receivers.map((receiver) => receiver.name))];
  fillSelect(select, [["", defaultLabel], ...names.map((name) => [name, name])]);
}

/** Wrap `callback` so that calls made while it runs cause one more run. Its argument tells whether one is pending. */
export function coalesceCalls(callback) {
  let isRunning = false;
  let isPending = false;
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isPending) {
        isPending = false;
        await callback(() => isPending);
      }
    } finally {
      isRunning = false;
    }
  };
}
