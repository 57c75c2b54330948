// Starts the page: navigation, polling of the server's state, and Quit.

import {
  addStoreListener,
  createHandler,
  isJobActive,
  notifyListeners,
  refreshStore,
  sendRequest,
  showError,
  store,
} from "./api.js";
import { setUpCompareView } from "./compare.js";
import { getElement } from "./dom.js";
import { setUpEnrollView } from "./enroll.js";
import { loadMicrophones, setUpLiveView } from "./live.js";
import { setUpProtectView } from "./protect.js";
import { getHeadline } from "./report.js";

const JOB_INTERVAL_MS = 500;
const LIVE_INTERVAL_MS = 250;
const IDLE_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 8000;

const navigationLinks = [...document.querySelectorAll("nav a")];
const failedPolls = new Set();
let activeJobIds = new Set();
let hasEnded = false;

function showCurrentView() {
  if (hasEnded) return;
  const currentLink = navigationLinks.find((link) => link.hash === location.hash) ?? navigationLinks[0];
  for (const link of navigationLinks) {
    link.ariaCurrent = link === currentLink ? "page" : null;
    getElement(`${link.hash.slice(1)}-view`).hidden = link !== currentLink;
  }
  document.title = `${currentLink.textContent} – streamguard`;
  getElement("error").hidden = true;
  if (currentLink.hash === "#live") loadMicrophones();
}

async function pollStore(name, busyIntervalMs, isBusy) {
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, isBusy() ? busyIntervalMs : IDLE_INTERVAL_MS));
    if (hasEnded) return;
    try {
      await refreshStore(name, POLL_TIMEOUT_MS);
      failedPolls.delete(name);
    } catch (error) {
      if (hasEnded) return;
      failedPolls.add(name);
      if (name === "live" && isBusy()) {
        // The last verdict must not stay on display as if it were current.
        store.live = { ...store.live, record: null, error: error.message };
        notifyListeners();
      }
    }
    getElement("disconnected").hidden = !failedPolls.size;
  }
}

/** Announce the jobs that have just ended, and reload the settings: a job may have saved a profile or a model. */
function handleEndedJobs() {
  const endedJobs = store.state.jobs.filter((job) => activeJobIds.has(job.id) && !isJobActive(job));
  activeJobIds = new Set(store.state.jobs.filter(isJobActive).map((job) => job.id));
  if (!endedJobs.length) return;
  const describeJob = (job) =>
    `${job.names[0]}: ${job.result?.report ? getHeadline(job.result.report.status) : job.state}.`;
  getElement("announcement").textContent = endedJobs.map(describeJob).join(" ");
  refreshStore("settings").catch(showError);
}

async function quitServer() {
  getElement("quit-dialog").close();
  await sendRequest("POST", "quit");
  hasEnded = true;
  window.dispatchEvent(new Event("quit"));
  document.body.classList.add("ended");
  getElement("ended-view").hidden = false;
  getElement("ended-view").focus();
}

getElement("error-dismiss").onclick = () => (getElement("error").hidden = true);
getElement("quit").onclick = () => getElement("quit-dialog").showModal();
getElement("quit-cancel").onclick = () => getElement("quit-dialog").close();
getElement("quit-confirm").onclick = createHandler(quitServer);

try {
  await Promise.all(Object.keys(store).map((name) => refreshStore(name)));
  setUpProtectView();
  setUpCompareView();
  setUpEnrollView();
  setUpLiveView();
  addStoreListener(handleEndedJobs);
  notifyListeners();
  showCurrentView();
  window.addEventListener("hashchange", showCurrentView);
  pollStore("state", JOB_INTERVAL_MS, () => activeJobIds.size > 0);
  pollStore("live", LIVE_INTERVAL_MS, () => store.live.is_child_running || store.live.record);
} catch (error) {
  showError(error);
}
