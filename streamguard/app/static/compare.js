// The view "Compare by ear". It displays the latest compare job, and removes the earlier ones.

import { addStoreListener, createHandler, isJobActive, listJobs, sendCommand, sendRequest, showError } from "./api.js";
import { addShortcut, createElement, formatTime, getElement, setText, syncChildren } from "./dom.js";
import { createJobStatus, getJobVersion, getOutputUrl, updateJobProgress } from "./jobs.js";
import { ComparisonPlayer } from "./player.js";
import { formatDownloadSize, getPreset, getPresetDescription, getPresetLabel, listFilePresets } from "./presets.js";
import { startProtectJob } from "./protect.js";
import { createBadge, createCauseDetails, getCaveat, getStatusClass } from "./report.js";
import { setUpDropZone, uploadFile } from "./uploads.js";

const ORIGINAL_KEY = ""; // The other clips' key is their preset's name.
const POSITION_INTERVAL_MS = 100;

const dropZone = getElement("compare-drop");
const removedJobIds = new Set();
let audioContext = null;
let session = null; // the playback state of the displayed job

export function setUpCompareView() {
  setUpDropZone(dropZone, ([file]) => file && compareFile(file).catch(showError));
  getElement("comparison-caveat").textContent =
    `Each verdict is for these seconds only, and for the recognizers that it names. ${getCaveat()}`;
  getElement("play").onclick = togglePlayback;
  getElement("comparison-remove").onclick = createHandler(() => sendCommand("DELETE", `jobs/${session.job.id}`));
  getElement("protect-whole").onclick = createHandler(async () => {
    await startProtectJob(session.job.request.upload_ids, session.lastPreset);
    location.hash = "protect";
  });
  getElement("excerpt-form").onsubmit = createHandler(() => {
    const startS = getElement("excerpt-start")
      .value.split(":")
      .reduce((total, part) => 60 * total + Number(part), 0);
    return startComparison(session.job.request.upload_ids, listCheckedPresets(), startS);
  });
  addShortcut(getElement("player"), "o", () => {
    selectClip(session.selectedKey === ORIGINAL_KEY ? (session.lastPreset ?? ORIGINAL_KEY) : ORIGINAL_KEY);
    getElement("clips").querySelector(":checked").focus();
  });
  window.addEventListener("hashchange", () => session?.player.isPlaying && togglePlayback());
  window.addEventListener("quit", () => session?.player.close());
  setInterval(renderPosition, POSITION_INTERVAL_MS);
  addStoreListener(renderView);
}

function listCheckedPresets() {
  const names = [...getElement("compare-presets").querySelectorAll(":checked")].map((input) => input.value);
  if (!names.length) throw new Error("Choose at least one preset to compare.");
  // A large download goes last, so that it does not delay the other clips.
  return names.sort((first, second) => getPreset(first).download_mb - getPreset(second).download_mb);
}

async function compareFile(file) {
  const presets = listCheckedPresets();
  const uploadId = await uploadFile(dropZone, file, "compare");
  if (uploadId) await startComparison([uploadId], presets, null);
}

async function startComparison(uploadIds, presets, startS) {
  for (const job of listJobs("compare").filter(isJobActive)) await sendRequest("POST", `jobs/${job.id}/cancel`);
  await sendCommand("POST", "jobs", { kind: "compare", upload_ids: uploadIds, presets, start_s: startS });
  getElement("comparison").focus();
}

function togglePlayback() {
  if (session.player.isPlaying) session.player.pause();
  else session.player.play();
  audioContext.resume(); // It is suspended until a user gesture.
  renderView();
}

function selectClip(key) {
  session.selectedKey = key;
  if (key !== ORIGINAL_KEY) session.lastPreset = key;
  session.player.selectClip(key);
  renderView();
}

function renderView() {
  renderPresetCheckboxes();
  const jobs = listJobs("compare");
  const job = jobs.pop();
  for (const { id } of jobs.filter((other) => !isJobActive(other) && !removedJobIds.has(other.id))) {
    removedJobIds.add(id);
    sendRequest("DELETE", `jobs/${id}`).catch(() => {}); // Another tab may have removed it first.
  }
  if (session?.job.id !== job?.id) {
    session?.player.close();
    session = job ? createSession(job) : null;
  }
  getElement("comparison").hidden = !job;
  if (!job) return;
  session.job = job;
  setText(getElement("comparison-name"), job.names[0]);
  getElement("comparison-remove").hidden = isJobActive(job);
  syncChildren(getElement("comparison-status"), [job], {
    getKey: () => job.id,
    getVersion: getJobVersion,
    create: createJobStatus,
    update: updateJobProgress,
  });
  getElement("player").hidden = !job.result;
  if (job.result) renderPlayer(job);
}

function createSession(job) {
  audioContext ??= new AudioContext();
  const player = new ComparisonPlayer(audioContext);
  player.selectClip(ORIGINAL_KEY);
  return { job, player, selectedKey: ORIGINAL_KEY, lastPreset: null, requestedOutputs: new Set() };
}

function renderPresetCheckboxes() {
  syncChildren(getElement("compare-presets"), listFilePresets(), {
    getKey: (preset) => preset.name,
    create: ({ name }) =>
      createElement(
        "label.checkbox",
        {},
        createElement("input", { type: "checkbox", value: name, checked: true }),
        getPresetLabel(name),
        createElement("span.hint"),
      ),
    update: (label, { name }) => setText(label.lastChild, formatDownloadSize(name)),
  });
}

function renderPlayer(job) {
  const { start_s: startS, length_s: lengthS, duration_s: durationS, clips } = job.result;
  if (!session.requestedOutputs.size) getElement("excerpt-start").value = formatTime(startS);
  for (const clip of clips.filter(({ output }) => output && !session.requestedOutputs.has(output))) {
    session.requestedOutputs.add(clip.output);
    loadClip(session, clip).catch(showError);
  }
  setText(
    getElement("excerpt-range"),
    `${formatTime(startS)}–${formatTime(startS + lengthS)} of ${formatTime(durationS)}`,
  );
  setText(getElement("play"), session.player.isPlaying ? "Pause" : "Play");
  getElement("play").disabled = !session.player.hasClip(ORIGINAL_KEY);
  getElement("protect-whole").disabled = !session.lastPreset;
  const presetClause = session.lastPreset ? ` with ${getPresetLabel(session.lastPreset)}` : "";
  setText(getElement("protect-whole"), `Protect the whole file${presetClause}`);
  const pendingClips = isJobActive(job)
    ? job.request.presets.slice(clips.length - 1).map((preset) => ({ preset }))
    : [];
  syncChildren(getElement("clips"), [...clips, ...pendingClips], {
    getKey: (clip) => `${job.id} ${getClipKey(clip)}`,
    getVersion: (clip) => "output" in clip,
    create: createClipRow,
    update(row, clip) {
      row.control.disabled = !session.player.hasClip(getClipKey(clip));
      row.control.checked = getClipKey(clip) === session.selectedKey;
    },
  });
}

const getClipKey = (clip) => clip.preset ?? ORIGINAL_KEY;

async function loadClip({ job, player }, clip) {
  const response = await fetch(getOutputUrl(job, clip.output));
  const buffer = await audioContext.decodeAudioData(await response.arrayBuffer());
  if (player !== session?.player) return;
  player.addClip(getClipKey(clip), buffer);
  renderView();
}

function createClipRow(clip) {
  const input = createElement("input", { type: "radio", name: "clip", onchange: () => selectClip(getClipKey(clip)) });
  const [title, description] = clip.preset
    ? [getPresetLabel(clip.preset), getPresetDescription(clip.preset)]
    : ["Original", "Your recording as it is."];
  const text = createElement(
    "span",
    {},
    createElement("strong", {}, title),
    createElement("span.hint", {}, description),
  );
  if (clip.error) text.append(createCauseDetails(clip.error));
  return createElement("label.clip", {}, input, text, createClipBadge(clip));
}

function createClipBadge({ preset, report, error }) {
  if (error) return createElement("span.badge.bad", {}, "Failed");
  if (!report) return createElement("span.badge", {}, preset ? "Not ready yet" : "Unprotected");
  if (!["protected", "not_covered"].includes(report.status)) return createBadge(report.status);
  const prefix = report.status === "protected" ? "Protected against" : "Protected only against";
  const text = `${prefix} ${report.protected_against.join(", ")}`;
  return createElement(`span.badge.${getStatusClass(report.status)}`, {}, text);
}

function renderPosition() {
  const player = session?.player;
  const position = player?.durationS ? player.positionS / player.durationS : 0;
  if (getElement("play-position").value !== position) getElement("play-position").value = position;
}
