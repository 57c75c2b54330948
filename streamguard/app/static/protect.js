// The view "Protect files".

import { addStoreListener, createHandler, listJobs, sendCommand, showError } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { getOutputUrl, renderJobCards } from "./jobs.js";
import { getPresetLabel, listFilePresets, renderPresetHint, renderPresetOptions } from "./presets.js";
import { createReport } from "./report.js";
import { setUpDropZone, uploadFile } from "./uploads.js";

const DOWNLOAD_LABELS = { protected: "Download the protected file", not_covered: "Download the partly protected file" };

const presetSelect = getElement("protect-preset");
const dropZone = getElement("protect-drop");

export function setUpProtectView() {
  setUpDropZone(dropZone, (files) => files.forEach((file) => protectFile(file, presetSelect.value).catch(showError)));
  presetSelect.onchange = renderView;
  addStoreListener(renderView);
}

export function startProtectJob(uploadIds, preset) {
  return sendCommand("POST", "jobs", { kind: "protect", upload_ids: uploadIds, preset });
}

async function protectFile(file, preset) {
  const uploadId = await uploadFile(dropZone, file, "protect");
  if (uploadId) await startProtectJob([uploadId], preset);
}

function renderView() {
  renderPresetOptions(presetSelect, listFilePresets());
  renderPresetHint(presetSelect, getElement("protect-preset-hint"));
  renderJobCards(getElement("protect-jobs"), listJobs("protect"), { createTitle, createBody });
}

function createTitle(job) {
  const presetLabel = createElement("span.hint", {}, getPresetLabel(job.request.preset));
  return [createElement("h3", {}, job.names[0]), presetLabel];
}

function createBody(job) {
  if (!job.result) return [createRetryForm(job)];
  const { report, dropped_metadata: droppedMetadata } = job.result;
  const droppedNote =
    droppedMetadata.length > 0 &&
    createElement("p.hint", {}, `Not kept from the original: ${droppedMetadata.join("; ")}.`);
  const createLink = (selector, text) =>
    createElement(selector, { href: getOutputUrl(job, "output"), download: "" }, text);
  if (report.status in DOWNLOAD_LABELS) {
    const link = createLink("a.button.primary", DOWNLOAD_LABELS[report.status]);
    const actions = createElement("div.row.spread", {}, link, createRetryForm(job));
    return [...createReport(report), droppedNote, createAudioPlayer(job), actions];
  }
  const disclosure = createElement(
    "details",
    {},
    createElement("summary", {}, "I need this file anyway"),
    createElement("p", {}, "Treat it as unprotected: ", createLink("a", job.result.download_name)),
  );
  return [...createReport(report), droppedNote, createRetryForm(job), disclosure];
}

function createAudioPlayer(job) {
  const source = getOutputUrl(job, "output");
  const audio = createElement("audio", { controls: true, preload: "none", src: source, "aria-label": "The result" });
  audio.onerror = () =>
    audio.replaceWith(createElement("p.hint", {}, "This browser cannot play it: download it to listen."));
  return audio;
}

function createRetryForm(job) {
  const select = createElement("select");
  renderPresetOptions(select, listFilePresets());
  select.value = job.request.preset;
  const onsubmit = createHandler(async () => {
    await startProtectJob(job.request.upload_ids, select.value);
    getElement("protect-jobs").firstElementChild.focus();
    if (!job.result) await sendCommand("DELETE", `jobs/${job.id}`);
  });
  const label = createElement("label.row", {}, "Preset", select);
  return createElement("form.row", { onsubmit }, label, createElement("button", {}, "Try again"));
}
