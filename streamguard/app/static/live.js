// The view "Live microphone", and its indicator in the header. It displays the records of `live --json`.

import { addStoreListener, createHandler, isJobActive, sendCommand, sendRequest, store } from "./api.js";
import { addShortcut, createElement, formatSentence, getElement, setText, syncChildren } from "./dom.js";
import { formatProfileWarning, getPreset, hasUsableProfile, renderPresetHint, renderPresetOptions } from "./presets.js";
import { createCauseDetails, getCaveat, getStatusClass, replaceJargon } from "./report.js";

const NO_SIGNAL_DB = -95;
const COVERAGE_GAP_PATTERN = /^NOT (?:SCORED|COVERED): (.+?): (.*)/; // See StreamConfig.format_coverage.
const SCORE_TEXTS = {
  protected: "Does not recognize you",
  recognized: "Recognizes you",
  inconclusive: "Could not check",
};

const presetSelect = getElement("live-preset");
const microphoneSelect = getElement("live-microphone");

export function setUpLiveView() {
  renderPresetOptions(
    presetSelect,
    store.settings.presets.filter((preset) => preset.supports_streams),
  );
  presetSelect.onchange = renderView;
  getElement("live-caveat").textContent = getCaveat();
  getElement("live-form").onsubmit = createHandler(async () => {
    await sendCommand("POST", "live/start", {
      preset: presetSelect.value,
      microphone: microphoneSelect.value || null,
      mute_on_accept: getElement("mute-on-accept").checked,
      make_default: getElement("make-default").checked,
    });
    getElement("live-panel").focus();
  });
  getElement("live-stop").onclick = createHandler(async () => {
    await sendCommand("POST", "live/stop");
    getElement("live-start").focus();
  });
  const toggleMute = createHandler(() => sendCommand("POST", "live/mute", { is_muted: !store.live.record?.muted }));
  getElement("live-mute").onclick = toggleMute;
  addShortcut(getElement("live-mute"), "m", toggleMute);
  addStoreListener(renderView);
}

export async function loadMicrophones() {
  const hint = getElement("live-microphone-hint");
  hint.hidden = true;
  const devices = await sendRequest("GET", "live/devices").catch((error) => {
    Object.assign(hint, { textContent: formatSentence(error.message), hidden: false });
    return { microphones: [], can_set_default: false };
  });
  getElement("make-default-field").hidden = !devices.can_set_default;
  syncChildren(microphoneSelect, [{ name: "", label: "The system's default" }, ...devices.microphones], {
    getKey: ({ name }) => name,
    create: ({ name, label }) => new Option(label, name),
  });
}

/** Return the CSS class and the indicator's text. A state that is unknown here is never "good". */
function classifyRecord(record) {
  if (!record) return ["", "starting"];
  if (record.state.startsWith("NOT PROTECTED")) return ["bad", "not protected"];
  if (record.problem) return record.problem === "starting" ? ["", "starting"] : ["warning", "silent"];
  if (record.muted) return ["warning", "muted"];
  if (!record.resemblances.length) return ["", "on"];
  return record.state.startsWith("Not recognised") ? ["good", "on"] : ["warning", "not confirmed"];
}

function renderView() {
  const { record, error, messages, is_child_running: isChildRunning } = store.live;
  const isRunning = Boolean(record) || isChildRunning;
  const [className, indicatorText] = isRunning && error ? ["warning", "not answering"] : classifyRecord(record);
  const indicator = getElement("live-indicator");
  Object.assign(indicator, { hidden: !isRunning && !error, className: `badge ${isRunning ? className : "bad"}` });
  setText(indicator, `Microphone ${isRunning ? indicatorText : "error"}`);

  getElement("live-form").hidden = isRunning;
  getElement("live-panel").hidden = !isRunning;
  renderOutcome();
  renderPresetHint(presetSelect, getElement("live-preset-hint"));
  const profileWarning = getPreset(presetSelect.value).needs_profile ? formatProfileWarning() : "";
  Object.assign(getElement("live-profile-warning"), { hidden: !profileWarning, textContent: profileWarning });
  const lacksProfile = getPreset(presetSelect.value).needs_profile && !hasUsableProfile();
  getElement("live-start").disabled = lacksProfile;
  getElement("live-needs-guard").hidden = !lacksProfile;

  getElement("live-state").className = `notice headline ${className}`;
  setText(getElement("live-state"), record?.state ?? (error ? "Not answering" : "Starting"));
  getElement("live-readings").hidden = getElement("live-mute").hidden = !record;
  getElement("live-stop").hidden = !isChildRunning;
  getElement("live-foreign").hidden = isChildRunning;
  getElement("live-busy").hidden = !store.state.jobs.some(isJobActive);
  renderMessages(messages);
  if (record) renderReadings(record);
}

function renderMessages(messages) {
  const gaps = messages.map((message) => message.match(COVERAGE_GAP_PATTERN)).filter(Boolean);
  syncChildren(getElement("live-gaps"), gaps, {
    getKey: ([message]) => message,
    create: ([, encoder, cause]) =>
      createElement("div.notice.warning", {}, `Not covered: the recognizer ${encoder}.`, createCauseDetails(cause)),
  });
  getElement("live-log").hidden = !messages.length;
  syncChildren(getElement("live-messages"), messages, {
    getKey: (message) => message,
    create: (message) => createElement("p", {}, message),
  });
}

function renderOutcome() {
  const { error, summary, record } = store.live;
  const element = getElement("live-outcome");
  element.hidden = !error && (!summary || Boolean(record));
  if (element.hidden) return;
  element.className = `notice ${error ? "bad" : getStatusClass(summary.status)}`;
  setText(element, error ? formatSentence(error) : `The last session has ended. ${replaceJargon(summary.verdict)}`);
}

function renderReadings(record) {
  setText(getElement("live-mute"), record.muted ? "Unmute" : "Mute");
  getElement("live-level").value = record.level_db;
  setText(
    getElement("live-level-text"),
    record.level_db < NO_SIGNAL_DB ? "Silent" : `${Math.round(record.level_db)} dB`,
  );
  const recorders = record.recorders && (record.recorders.join(", ") || "no app yet");
  const statistics = `Delay: ${Math.round(record.latency_ms)} ms. Dropouts: ${record.dropouts}.`;
  setText(getElement("live-statistics"), statistics + (recorders ? ` Listening to StreamGuard: ${recorders}.` : ""));
  syncChildren(getElement("live-scores"), record.resemblances, {
    getKey: ({ encoder }) => encoder,
    create({ encoder }) {
      const meter = createElement("meter", { "aria-label": `How close ${encoder} is to recognizing you` });
      return createElement(
        "div.gauge",
        {},
        createElement("span", {}, `Recognizer ${encoder}`),
        meter,
        createElement("span"),
      );
    },
    update({ children: [, meter, badge] }, { similarity, threshold, stranger, verdict }) {
      meter.value = (similarity - stranger) / (threshold - stranger); // 0 for another speaker, 1 at the threshold
      meter.className = getStatusClass(verdict);
      badge.className = `badge ${getStatusClass(verdict)}`;
      setText(badge, SCORE_TEXTS[verdict]);
    },
  });
}
