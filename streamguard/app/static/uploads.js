// Drop zones, and uploads with progress. The browser streams each file from disk.

import { parseResponse, showError, store } from "./api.js";
import { createElement, formatSentence } from "./dom.js";

const dropHandlers = new Map();
let activeUploadCount = 0;
let lastUpload = Promise.resolve();

const formatLimit = () => `${store.settings.max_upload_bytes / 1e9} GB`;

/** Fill `zone`, and call `handleFiles` with the files that are chosen there or dropped anywhere on its view. */
export function setUpDropZone(zone, handleFiles) {
  const multiple = "multiple" in zone.dataset;
  const input = createElement("input", { type: "file", multiple, hidden: true });
  input.onchange = () => {
    handleFiles([...input.files]);
    input.value = ""; // Otherwise choosing the same file again fires no event.
  };
  zone.append(
    createElement("strong", {}, zone.dataset.prompt),
    createElement("button", { onclick: () => input.click() }, multiple ? "Choose files" : "Choose a file"),
    createElement("span.hint", {}, `Up to ${formatLimit()}${multiple ? " each" : ""}. Your original is not changed.`),
    input,
  );
  zone.after(createElement("div.stack.uploads"));
  dropHandlers.set(zone, handleFiles);
}

/** Upload `file`, with a progress card under `zone`. Resolve to its ID, or to null if it failed or was cancelled. */
export async function uploadFile(zone, file, kind) {
  const request = new XMLHttpRequest(); // fetch reports no upload progress.
  const progress = createElement("progress", { value: 0, "aria-label": "Copying" });
  const button = createElement("button.plain", {}, "Cancel");
  const status = createElement("div.row", {}, createElement("span.hint", {}, "Copying"), progress);
  const header = createElement("div.card-header", {}, createElement("h3", {}, file.name), button);
  const card = createElement("article.card", {}, header, status);
  zone.nextElementSibling.append(card);
  button.onclick = () => {
    card.remove();
    request.abort();
  };
  request.upload.onprogress = (event) => (progress.value = event.loaded / (event.total || 1));
  activeUploadCount += 1;
  try {
    // One at a time: that keeps their order, and leaves the browser connections for polling.
    lastUpload = lastUpload.catch(() => {}).then(() => (card.isConnected ? sendFile(request, file, kind) : null));
    const uploadId = await lastUpload;
    card.remove();
    return uploadId;
  } catch (error) {
    status.replaceWith(createElement("p.notice.bad", { role: "alert" }, formatSentence(error.message)));
    button.textContent = "Dismiss";
    return null;
  } finally {
    activeUploadCount -= 1;
  }
}

async function sendFile(request, file, kind) {
  if (file.size > store.settings.max_upload_bytes) {
    throw new Error(`This file is larger than the limit of ${formatLimit()}.`);
  }
  request.open("POST", `api/uploads?${new URLSearchParams({ name: file.name, kind })}`);
  const { type } = await new Promise((resolve) => {
    request.onload = request.onerror = request.onabort = resolve;
    request.send(file);
  });
  if (type === "error") throw new Error("This could not be copied. If it is a folder, drop the files that are in it.");
  return type === "abort" ? null : parseResponse(request.status, request.responseText).id;
}

// The whole window accepts drops, since the browser would leave the page for a file that misses the zone.
window.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
window.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
window.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  const files = [...event.dataTransfer.files];
  const zone = [...dropHandlers.keys()].find((candidate) => candidate.offsetParent);
  if (!zone || !files.length) return;
  if (files.length > 1 && !("multiple" in zone.dataset)) showError(new Error("Drop one file at a time here."));
  else dropHandlers.get(zone)(files);
});
window.addEventListener("beforeunload", (event) => activeUploadCount && event.preventDefault());
