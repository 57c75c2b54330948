// The parts of a job's card that do not depend on its kind.

import { createHandler, isJobActive, sendCommand } from "./api.js";
import { createElement, formatSentence, setText, syncChildren } from "./dom.js";

export const getJobVersion = (job) => (isJobActive(job) ? "active" : job.state);
export const getOutputUrl = (job, key) => `api/jobs/${job.id}/outputs/${key}`;

/** Return a progress bar with a Cancel button, or why the job has no result. It is empty for a job that is done. */
export function createJobStatus(job) {
  if (job.state === "done") return createElement("div.empty");
  if (job.state === "failed") return createElement("p.notice.bad", {}, formatSentence(job.error));
  if (job.state === "cancelled") return createElement("p.notice", {}, "Cancelled.");
  const onclick = createHandler(() => sendCommand("POST", `jobs/${job.id}/cancel`));
  return createElement(
    "div.row.job-progress",
    {},
    createElement("span.numeric"),
    createElement("progress", { "aria-label": "Progress" }),
    createElement("button", { onclick }, "Cancel"),
  );
}

export function updateJobProgress(element, job) {
  if (!isJobActive(job)) return;
  const progress = element.querySelector("progress");
  setText(progress.previousElementSibling, describeProgress(job));
  if (job.progress || job.state === "queued") progress.value = job.progress;
  else progress.removeAttribute("value");
}

function describeProgress(job) {
  if (job.is_cancelling) return "Cancelling";
  if (job.state === "queued") return "Waiting for its turn";
  return job.progress ? `Working, ${Math.floor(100 * job.progress)}%` : "Getting ready";
}

/** Display `jobs`, the newest first. `createBody` returns what follows the status of a job that has ended. */
export function renderJobCards(container, jobs, { createTitle, createBody, removeLabel = "Remove" }) {
  syncChildren(container, jobs.toReversed(), {
    getKey: (job) => job.id,
    getVersion: getJobVersion,
    update: updateJobProgress,
    create(job) {
      const onclick = createHandler(() => sendCommand("DELETE", `jobs/${job.id}`));
      const removeButton = !isJobActive(job) && createElement("button.plain", { onclick }, removeLabel);
      const header = createElement("div.card-header", {}, createTitle(job), removeButton);
      return createElement(
        "article.card",
        { tabIndex: -1 },
        header,
        createJobStatus(job),
        !isJobActive(job) && createBody(job),
      );
    },
  });
}
