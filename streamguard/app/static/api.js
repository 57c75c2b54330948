// Requests to the server, and the page's copy of its state. URLs are relative, so that they include the token.

import { formatSentence, getElement } from "./dom.js";

const REQUEST_TIMEOUT_MS = 60_000;

/** The latest response of each GET endpoint. */
export const store = { settings: null, state: null, live: null };
const listeners = [];
const requestCounts = {};
const appliedRequests = {};

export async function sendRequest(method, path, body, timeoutMs = REQUEST_TIMEOUT_MS) {
  const options = { method, body: body && JSON.stringify(body), signal: AbortSignal.timeout(timeoutMs) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("There was no answer from streamguard.");
  });
  return parseResponse(response.status, await response.text());
}

export function parseResponse(status, text) {
  if (status === 200) return JSON.parse(text);
  throw new Error(text.startsWith("{") ? JSON.parse(text).error : text);
}

export function addStoreListener(listener) {
  listeners.push(listener);
}

export function notifyListeners() {
  if (Object.values(store).every(Boolean)) listeners.forEach((listener) => listener());
}

/** Fetch `store[name]` again. A response that a later request's has overtaken is dropped. */
export async function refreshStore(name, timeoutMs) {
  const requestNumber = (requestCounts[name] = (requestCounts[name] ?? 0) + 1);
  const value = await sendRequest("GET", name, undefined, timeoutMs);
  if (requestNumber < appliedRequests[name]) return;
  appliedRequests[name] = requestNumber;
  store[name] = value;
  notifyListeners();
}

/** Send a request that changes the server's state, and display the new state. */
export async function sendCommand(method, path, body) {
  const response = await sendRequest(method, path, body);
  await refreshStore(path.startsWith("live") ? "live" : "state");
  return response;
}

export function listJobs(kind) {
  return store.state.jobs.filter((job) => job.request.kind === kind);
}

export function isJobActive(job) {
  return job.state === "queued" || job.state === "running";
}

export function showError(error) {
  getElement("error-text").textContent = formatSentence(error.message);
  getElement("error").hidden = false;
}

/** Wrap `action` as an event listener that displays its error, and ignores events while it is still running. */
export function createHandler(action) {
  let isRunning = false;
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    if (isRunning) return;
    isRunning = true;
    getElement("error").hidden = true;
    try {
      await action(event);
    } catch (error) {
      showError(error);
    } finally {
      isRunning = false;
    }
  };
}
