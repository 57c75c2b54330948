// A report in ordinary words. Every verdict, cloner and piece of advice comes from the library.

import { store } from "./api.js";
import { createElement, formatSentence, formatTime } from "./dom.js";

const MAX_LISTED_RANGES = 8;
// status: [CSS class, badge text]
const BADGES = {
  protected: ["good", "Protected"],
  not_covered: ["warning", "Partly protected"],
  inconclusive: ["warning", "Could not be checked"],
  no_voice: ["warning", "No speech found"],
  recognized: ["bad", "Still recognized"],
};
const COVERAGE_BADGES = {
  protected: ["good", "Protected against"],
  not_covered: ["warning", "Not covered"],
  inconclusive: ["warning", "Could not check"],
  recognized: ["bad", "Recognized by"],
};
const HEADLINES = {
  protected: "Protected against the recognizers below, and only those",
  not_covered: "Partly protected: not every recognizer could be used",
  inconclusive: "Not confirmed: the protection could not be checked",
  no_voice: "Not confirmed: no speech was found",
  recognized: "Not protected: a voice is still recognized",
};

const OTHER_CLONERS_TEXT =
  "That includes commercial ones, and any above that only shares a design or also reads the recording.";

/** The page says "recognizer" where the library says "encoder", which a podcaster knows as a codec. */
export const replaceJargon = (text) =>
  text.replace(/\ban encoder /g, "a recognizer ").replace(/ encoder(?=s?[' ])/g, " recognizer");
export const getCaveat = () => replaceJargon(store.settings.caveat);
export const getStatusClass = (status) => BADGES[status][0];
export const getHeadline = (status) => HEADLINES[status];

export function createBadge(status, badges = BADGES) {
  const [className, text] = badges[status];
  return createElement(`span.badge.${className}`, {}, text);
}

/** Return the elements of a whole report. `hasTimeline` is false if its times are not those of the user's file. */
export function createReport(report, { hasTimeline = true } = {}) {
  return [
    createElement(`p.notice.headline.${getStatusClass(report.status)}`, {}, getHeadline(report.status)),
    ...report.speakers.map((speaker) =>
      createElement("section.speaker", {}, hasTimeline && createTimeline(speaker, report), createCoverage(speaker)),
    ),
    report.speakers.length > 0 && createOtherClonersSection(report.speakers.length),
    report.quality !== null && createElement("p.hint", {}, report.quality),
    createElement(
      "section.advice",
      {},
      createElement("h4", {}, "What to do next"),
      report.advice.map((text) => createElement("p", {}, replaceJargon(text))),
    ),
  ];
}

function createOtherClonersSection(speakerCount) {
  const badge = createElement("span.badge", {}, "Not covered");
  const row = createCoverageRow(badge, "Every other cloner.", `${OTHER_CLONERS_TEXT} ${getCaveat()}`);
  return createElement("section", {}, speakerCount > 1 && createElement("h4", {}, "All speakers"), row);
}

function formatRange(range) {
  return `${formatTime(range.start_s)}–${formatTime(Math.ceil(range.end_s))}`;
}

function createTimeline(speaker, report) {
  const bars = speaker.timeline.map((range) => {
    const title = `${formatRange(range)}: ${BADGES[range.verdict][1]}`;
    const bar = createElement(`span.${getStatusClass(range.verdict)}`, { title });
    bar.style.left = `${(100 * range.start_s) / report.duration_s}%`;
    bar.style.width = `${(100 * (range.end_s - range.start_s)) / report.duration_s}%`;
    return bar;
  });
  const tickFractions = report.duration_s < 30 ? [0, 1] : [0, 0.5, 1]; // The labels have a resolution of 1 s.
  const ticks = tickFractions.map((fraction) => createElement("span", {}, formatTime(fraction * report.duration_s)));
  const label = `When speaker ${speaker.number} talks: ${formatRanges(speaker.timeline, MAX_LISTED_RANGES)}`;
  const failureLines = ["recognized", "inconclusive"].map((verdict) => {
    const ranges = speaker.timeline.filter((range) => range.verdict === verdict);
    // Every range is listed, since the user may have to cut them all.
    return ranges.length > 0 && createElement("p.ranges", {}, `${BADGES[verdict][1]} at ${formatRanges(ranges)}`);
  });
  return [
    createElement("h4", {}, `Speaker ${speaker.number}`),
    createElement("div.timeline", { role: "img", "aria-label": label }, bars),
    createElement("div.ticks.hint", { "aria-hidden": "true" }, ticks),
    ...failureLines,
  ];
}

function formatRanges(ranges, maxCount = Infinity) {
  const omittedCount = ranges.length - maxCount;
  return ranges.slice(0, maxCount).map(formatRange).join(", ") + (omittedCount > 0 ? ` and ${omittedCount} more` : "");
}

function createCoverage(speaker) {
  return speaker.coverage.map(({ encoder, cloners, status, cause }) =>
    createCoverageRow(
      createBadge(status, COVERAGE_BADGES),
      `The recognizer ${encoder}.`,
      cloners ? `Used by: ${cloners}.` : "Used by whichever cloners use this file.",
      cause && createCauseDetails(cause),
    ),
  );
}

export function createCauseDetails(cause) {
  return createElement("details.hint", {}, createElement("summary", {}, "Why?"), formatSentence(cause));
}

function createCoverageRow(badge, title, text, details) {
  const description = createElement("div", {}, createElement("strong", {}, title), ` ${text}`, details);
  return createElement("div.coverage", {}, badge, description);
}
