// The view "Your voice": collects recordings, and trains the guard on them.

import {
  addStoreListener,
  createHandler,
  isJobActive,
  listJobs,
  refreshStore,
  sendCommand,
  showError,
  store,
} from "./api.js";
import { createElement, formatTime, getElement, setText, syncChildren } from "./dom.js";
import { renderJobCards } from "./jobs.js";
import { formatProfileWarning } from "./presets.js";
import { startRecording } from "./recorder.js";
import { createReport } from "./report.js";
import { setUpDropZone, uploadFile } from "./uploads.js";

const dropZone = getElement("enroll-drop");
const deviceSelect = getElement("record-device");
let recording = null;
let recordedS = 0;

export function setUpEnrollView() {
  const paragraphs = store.settings.passage.split("\n\n").map((text) => createElement("p", {}, text));
  getElement("passage").append(...paragraphs);
  getElement("min-enrollment").textContent = store.settings.min_enrollment_s;
  setUpDropZone(dropZone, (files) => files.forEach((file) => addRecording(file).catch(showError)));
  getElement("record").onclick = createHandler(() => (recording ? finishRecording() : beginRecording()));
  getElement("record-discard").onclick = () => {
    stopRecording();
    getElement("record").focus();
  };
  deviceSelect.onchange = createHandler(() => {
    recording.stop("");
    recording = null;
    return beginRecording(deviceSelect.value).finally(renderView);
  });
  getElement("enroll-form").onsubmit = createHandler(startTraining);
  window.addEventListener("beforeunload", (event) => recording && event.preventDefault());
  // The microphone must not stay open while its controls are hidden.
  window.addEventListener("hashchange", () => recording && finishRecording().catch(showError));
  window.addEventListener("quit", () => recording && stopRecording());
  addStoreListener(renderView);
}

async function addRecording(file) {
  if (!(await uploadFile(dropZone, file, "enroll"))) return;
  await refreshStore("state");
  getElement("train").focus();
}

async function beginRecording(deviceId) {
  recordedS = 0;
  recording = await startRecording(deviceId, (durationS, peakDb) => {
    recordedS = durationS;
    setText(getElement("record-time"), formatTime(durationS));
    getElement("record-level").value = peakDb;
    if (durationS >= store.settings.max_enrollment_s) finishRecording().catch(showError);
  });
  setText(getElement("record-time"), formatTime(recordedS));
  renderView();
  if (getElement("enroll-view").hidden) return void stopRecording(); // The user left during the permission prompt.
  const devices = (await navigator.mediaDevices.enumerateDevices()).filter(({ kind }) => kind === "audioinput");
  deviceSelect.replaceChildren(...devices.map((device) => new Option(device.label, device.deviceId)));
  deviceSelect.value = recording?.deviceId;
}

function stopRecording() {
  const file = recording.stop(`Passage (${formatTime(recordedS).replace(":", " min ")} s).wav`);
  recording = null;
  renderView();
  return file;
}

async function finishRecording() {
  await addRecording(stopRecording());
}

async function startTraining() {
  const earlierJobs = listJobs("enroll");
  const uploadIds = store.state.recordings.map(({ id }) => id);
  await sendCommand("POST", "jobs", {
    kind: "enroll",
    upload_ids: uploadIds,
    overwrite: getElement("overwrite").checked,
  });
  getElement("overwrite").checked = false;
  for (const job of earlierJobs) await sendCommand("DELETE", `jobs/${job.id}`);
  getElement("enroll-jobs").firstElementChild.focus();
}

function renderView() {
  const isLiveRunning = Boolean(store.live.record); // The browser's default microphone may then be the protected one.
  setText(getElement("record"), recording ? "Finish recording" : "Start recording");
  getElement("record").disabled = isLiveRunning && !recording;
  getElement("record-blocked").hidden = !getElement("record").disabled;
  for (const id of ["record-discard", "record-time", "record-level", "record-device-field"]) {
    getElement(id).hidden = !recording;
  }
  renderProfileStatus();
  renderJobCards(getElement("enroll-jobs"), listJobs("enroll"), { createTitle, createBody, removeLabel: "Dismiss" });
  renderRecordings();
}

function renderProfileStatus() {
  const { profile } = store.settings;
  const element = getElement("profile-status");
  element.hidden = !profile || listJobs("enroll").some((job) => job.state === "done");
  if (!profile) return;
  const names = profile.encoders.map(({ name }) => name).join(", ");
  const warning = formatProfileWarning();
  element.classList.toggle("bad", Boolean(warning));
  setText(element, profile.error ? warning : `You already have a guard, trained against ${names}. ${warning}`);
}

function renderRecordings() {
  const { recordings } = store.state;
  const isTraining = listJobs("enroll").some(isJobActive);
  getElement("passage-card").hidden = dropZone.hidden = isTraining && !recording;
  getElement("enroll-form").hidden = isTraining || !recordings.length;
  getElement("overwrite-field").hidden = getElement("overwrite").disabled = !store.settings.profile;
  syncChildren(getElement("recordings"), recordings, {
    getKey: ({ id }) => id,
    create({ id, name }) {
      const onclick = createHandler(() => sendCommand("DELETE", `uploads/${id}`));
      const button = createElement(
        "button.plain",
        { type: "button", onclick, "aria-label": `Remove ${name}` },
        "Remove",
      );
      return createElement("li.card-header", {}, createElement("span", {}, name), button);
    },
  });
}

function createTitle(job) {
  const titles = {
    done: "Your guard is saved, and was tested on speech that it had not heard",
    failed: "No guard was trained",
  };
  return createElement("h3", {}, titles[job.state] ?? "Training your guard");
}

function createBody(job) {
  if (!job.result) return [];
  const secrecyNote = "Keep the guard's file secret: some cloners could work from it. It stays when you quit.";
  const liveLink = createElement("a.button", { href: "#live" }, "Go to the live microphone");
  return [
    ...createReport(job.result.report, { hasTimeline: false }),
    createElement("p.hint", {}, secrecyNote),
    job.result.report.status !== "recognized" && createElement("div.row", {}, liveLink),
  ];
}
