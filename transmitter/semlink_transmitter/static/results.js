// Renders a result by its keys, so that a new task needs no change here.

import { sendRequest } from "./api.js";
import { createElement, createNote, createSvgElement, fillTable, formatNumber } from "./dom.js";

const CLASS_COLORS = ["#4e9be6", "#e6553f", "#f2d13c", "#8a5fd3", "#ef8fc5", "#46b35c", "#f2932e", "#9c6b45", "#2ccfc4", "#b8f23c", "#ffffff"];
const MASK_ALPHA = 150;
const MAX_DIFF_WORD_COUNT = 1500; // The diff takes quadratic time and memory.

/** Return the nodes that display `result`. `input` has the `text` and the `image` that were sent. */
export async function renderResult(result, input) {
  if ("text" in result) return renderTextDiff(result.text, input.text ?? "");
  if ("image" in result) return renderImage(await loadImage(decodeBase64(result.image), "The received image"), input.image);
  if ("mask" in result) return renderMask(result, input.image);
  if ("boxes" in result) return renderBoxes(result.boxes, input.image);
  if ("matches" in result) return [createElement("div", { className: "matches" }, ...(await Promise.all(result.matches.map(renderMatch))))];
  if (!("score" in result)) return [createElement("pre", {}, JSON.stringify(result, null, 2))];
  const topLabels = result.top ?? [{ label: "confidence", score: result.score }];
  const rows = topLabels.map(({ label, score }) => [label, `${formatNumber(100 * score)}%`]);
  return [createElement("p", { className: "prediction" }, result.label ?? result.answer), fillTable(createElement("table"), rows)];
}

export async function renderInput({ text, image }) {
  const nodes = [];
  if (image) nodes.push((await loadImage(image, "The sent image")) ?? createNote("This browser cannot display that format."));
  if (text) nodes.push(createElement("p", { className: "text" }, text));
  return nodes;
}

export function drawConstellation(svg, points, axisLimit) {
  const style = points.length < 40 ? { r: axisLimit / 25, opacity: 0.9 } : { r: axisLimit / 60, opacity: 0.45 };
  const markers = points.map(([x, y]) => createSvgElement("circle", { cx: x, cy: -y, ...style }));
  const axes = createSvgElement("path", { d: `M${-axisLimit} 0H${axisLimit}M0 ${-axisLimit}V${axisLimit}M1 0A1 1 0 1 0 1 0.001` });
  svg.setAttribute("viewBox", `${-axisLimit} ${-axisLimit} ${2 * axisLimit} ${2 * axisLimit}`);
  svg.replaceChildren(axes, ...markers);
}

/** Return a decoded image element, or null if this browser cannot decode the file. */
export async function loadImage(file, alt) {
  const image = createElement("img", { alt, src: URL.createObjectURL(file) });
  const decodedImage = await image.decode().then(() => image, () => null);
  URL.revokeObjectURL(image.src);
  return decodedImage;
}

/** Draw `image` over white on a new canvas, and return its context. */
export function drawToCanvas(image, width = image.naturalWidth, height = image.naturalHeight) {
  const context = createElement("canvas", { width, height }).getContext("2d");
  context.fillStyle = "white";
  context.imageSmoothingQuality = "high";
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return context;
}

const decodeBase64 = (encoded) => new Blob([Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0))]);
const readPixels = (context) => context.getImageData(0, 0, context.canvas.width, context.canvas.height);
const parseColor = (color) => [1, 3, 5].map((offset) => parseInt(color.slice(offset, offset + 2), 16));

async function renderImage(receivedImage, sentFile) {
  const sentImage = await loadImage(sentFile, "");
  if (sentImage?.naturalWidth !== receivedImage.naturalWidth) return [receivedImage];
  const [received, sent] = [receivedImage, sentImage].map((image) => readPixels(drawToCanvas(image)).data);
  const colorSampleCount = 0.75 * received.length; // The samples are RGBA.
  const mse = received.reduce((sum, value, index) => sum + (value - sent[index]) ** 2, 0) / colorSampleCount;
  return [receivedImage, createNote(`PSNR ${formatNumber(10 * Math.log10(255 ** 2 / mse), 1)} dB`)];
}

async function renderMask({ mask, classes }, sentFile) {
  const context = drawToCanvas(await loadImage(decodeBase64(mask), ""));
  const overlay = readPixels(context);
  const classIndices = new Set();
  const palette = CLASS_COLORS.map((color) => [...parseColor(color), MASK_ALPHA]);
  for (let offset = 0; offset < overlay.data.length; offset += 4) {
    const index = overlay.data[offset];
    classIndices.add(index);
    overlay.data.set(classes[index] === "background" ? [0, 0, 0, 0] : palette[index % palette.length], offset);
  }
  context.putImageData(overlay, 0, 0);
  const legend = [...classIndices].sort((a, b) => a - b).filter((index) => classes[index] !== "background").map((index) => {
    const swatch = createElement("span", { className: "swatch" }, classes[index]);
    swatch.style.borderColor = CLASS_COLORS[index % CLASS_COLORS.length];
    return swatch;
  });
  const baseImage = (await loadImage(sentFile, "The image, with its mask")) ?? createElement("img", { alt: "The mask", width: overlay.width, height: 200 });
  return [createElement("div", { className: "layers" }, baseImage, context.canvas), createNote(...(legend.length ? legend : ["Nothing found"]))];
}

async function renderBoxes(boxes, sentFile) {
  const image = await loadImage(sentFile, "The image, with its boxes");
  const descriptions = boxes.map(({ box, score }) => `[${box.map(Math.round).join(", ")}] ${formatNumber(100 * score)}%`);
  const caption = createNote(descriptions.join("; ") || "Nothing found");
  if (!image) return [caption];
  const rectangles = boxes.map(({ box: [x, y, right, bottom], score }) =>
    createSvgElement("rect", { x, y, width: right - x, height: bottom - y, opacity: score ** 2 + 0.1 }),
  );
  const overlay = createSvgElement("svg", { viewBox: `0 0 ${image.naturalWidth} ${image.naturalHeight}` }, ...rectangles);
  return [createElement("div", { className: "layers" }, image, overlay), caption];
}

async function renderMatch({ id, score }) {
  const path = `station/v1/galleries/samples/thumbnails/${encodeURIComponent(id)}`;
  const thumbnail = await sendRequest(path).then((file) => loadImage(file, ""), () => null);
  return createElement("figure", {}, thumbnail ?? "", createElement("figcaption", {}, `${id} ${score.toFixed(2)}`));
}

/** Highlight inserted words and strike out deleted ones, by the longest common subsequence (LCS). */
function renderTextDiff(receivedText, sentText) {
  const [receivedWords, sentWords] = [receivedText, sentText].map((text) => text.match(/\s*\S+/g) ?? []);
  const isExact = receivedText === sentText;
  if (Math.max(receivedWords.length, sentWords.length) > MAX_DIFF_WORD_COUNT) {
    return [createElement("p", { className: "text" }, receivedText), createNote(isExact ? "Exact" : "Changed, and too long for a diff")];
  }
  const lcsLengths = Array.from({ length: receivedWords.length + 1 }, () => new Uint16Array(sentWords.length + 1));
  const isMatch = (i, j) => receivedWords[i]?.trim() === sentWords[j]?.trim();
  for (let i = receivedWords.length - 1; i >= 0; i--) {
    for (let j = sentWords.length - 1; j >= 0; j--) {
      lcsLengths[i][j] = isMatch(i, j) ? lcsLengths[i + 1][j + 1] + 1 : Math.max(lcsLengths[i + 1][j], lcsLengths[i][j + 1]);
    }
  }
  const paragraph = createElement("p", { className: "text" });
  const appendChange = (tag, word) =>
    paragraph.append(word.match(/^\s*/)[0] || (paragraph.firstChild ? " " : ""), createElement(tag, {}, word.trim()));
  for (let i = 0, j = 0; i < receivedWords.length || j < sentWords.length; ) {
    if (isMatch(i, j)) {
      paragraph.append(receivedWords[i++]);
      j++;
    } else if (i === receivedWords.length || (j < sentWords.length && lcsLengths[i][j + 1] >= lcsLengths[i + 1][j])) {
      appendChange("del", sentWords[j++]);
    } else {
      appendChange("mark", receivedWords[i++]);
    }
  }
  return [paragraph, createNote(isExact ? "Exact" : `${lcsLengths[0][0]} of ${sentWords.length} words are correct`)];
}
