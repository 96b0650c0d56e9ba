// Polls the job list, and handles the action buttons of each row.
import { requestBlob, requestJson } from "./api.js";
import { $, $$, cloneTemplate, notifyScreenReader, runButtonAction, setText } from "./dom.js";
import { downloadModel, showReport } from "./results.js";
import { getJobName, getStatusBadge, hasReport, removeRow, renderJob } from "./row.js";
import { setSignedIn } from "./sign-in.js";

const PAGE_SIZE = 20;
// The largest `limit` that GET /jobs accepts.
const MAX_REQUEST_LIMIT = 500;
const ACTIVE_POLL_INTERVAL_MS = 500;
const IDLE_POLL_INTERVAL_MS = 5000;
const ERROR_POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 10_000;
// Longer than a slow double click, so that scrolling cannot move another button under the second click.
const SCROLL_DELAY_MS = 1500;

// Maps a job id to { job, row }: the latest job object and its list item.
const entriesById = new Map();
let requestedJobCount = PAGE_SIZE;
let pollTimer;
let latestRefreshId = 0;
// The most recently submitted job, with the scroll position and the focused element at submission.
let trackedJob;

// Keyed by each button's data-action attribute.
const actionHandlers = {
  download: downloadModel,
  report: showReport,
  finish: finishJob,
  cancel: (job) => requestBlob("POST", `jobs/${job.id}/cancel`),
  delete: deleteJob,
};

async function finishJob(job) {
  await requestBlob("POST", `jobs/${job.id}/finish`);
  notifyScreenReader("The search is finishing.");
}

async function deleteJob(job) {
  const isConfirmed = confirm(`Delete the job for ${getJobName(job)}, with its files?`);
  if (isConfirmed) await requestBlob("DELETE", `jobs/${job.id}`);
}

export const isDeletedOrCancelled = (id) => !entriesById.has(id) || entriesById.get(id).job.status === "cancelled";

function createEntry(job) {
  const entry = { job, row: cloneTemplate("job") };
  for (const button of $$("[data-action]", entry.row)) {
    const handleAction = actionHandlers[button.dataset.action];
    button.onclick = () => runButtonAction(button, entry.row, () => handleAction(entry.job)).then(refreshJobs);
  }
  entriesById.set(job.id, entry);
  return entry;
}

// Creates or updates the row of `job`, and returns the row.
function upsertRow(job) {
  const entry = entriesById.get(job.id) ?? createEntry(job);
  const hasStatusChanged = entry.job.status !== job.status;
  entry.job = job;
  renderJob(entry.row, job);
  if (hasStatusChanged) {
    const detail = job.error?.detail ?? job.report?.summary ?? "";
    notifyScreenReader(`${getJobName(job)}: ${getStatusBadge(job).text}. ${detail}`);
    if (job.finished_at) scrollToTrackedJob(job.id);
  }
  return entry.row;
}

// Does nothing if `id` is not the tracked job, or if the user has scrolled or moved the focus since submitting it.
function scrollToTrackedJob(id) {
  if (trackedJob?.id !== id) return;
  if (trackedJob.scrollY !== scrollY || trackedJob.focusedElement !== document.activeElement) return;
  entriesById.get(id)?.row.scrollIntoView({ block: "nearest" });
  trackedJob.scrollY = scrollY;
}

export function addSubmittedJob(job) {
  $("#jobs").prepend(upsertRow(job));
  const viewState = { id: job.id, scrollY, focusedElement: document.activeElement };
  setTimeout(() => {
    trackedJob = viewState;
    scrollToTrackedJob(job.id);
  }, SCROLL_DELAY_MS);
  refreshJobs();
}

// GET /jobs omits reports. A report is immutable, so each is fetched once.
async function attachReport(job) {
  if (!hasReport(job)) return job;
  const cachedReport = entriesById.get(job.id)?.job.report;
  if (cachedReport) return { ...job, report: cachedReport };
  const { report } = await requestJson("GET", `jobs/${job.id}`, { timeoutMs: POLL_TIMEOUT_MS }).catch(() => job);
  return { ...job, report };
}

async function fetchJobs() {
  const jobs = [];
  let nextPath = `/jobs?limit=${Math.min(requestedJobCount, MAX_REQUEST_LIMIT)}`;
  while (nextPath && jobs.length < requestedJobCount) {
    const page = await requestJson("GET", `.${nextPath}`, { timeoutMs: POLL_TIMEOUT_MS });
    jobs.push(...page.items);
    nextPath = page.next;
  }
  return { jobs: await Promise.all(jobs.map(attachReport)), hasMore: Boolean(nextPath) };
}

function renderJobList(jobs, hasMore) {
  const list = $("#jobs");
  const currentIds = new Set(jobs.map((job) => job.id));
  for (const [id, { row }] of entriesById) {
    if (currentIds.has(id)) continue;
    entriesById.delete(id);
    removeRow(row);
  }
  // Moving a row removes its focus, so only rows at the wrong index are moved.
  jobs.map(upsertRow).forEach((row, index) => {
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
  });
  if (!hasMore && $("#load-more") === document.activeElement) list.lastElementChild?.focus();
  $("#load-more").hidden = !hasMore;
  $("#no-jobs").hidden = jobs.length > 0;
}

export async function refreshJobs() {
  const refreshId = ++latestRefreshId;
  clearTimeout(pollTimer);
  const { error, jobs, hasMore } = await fetchJobs().catch((error) => ({ error }));
  if (refreshId !== latestRefreshId) return;
  const connectionError = $("#connection-error");
  if (error?.status === 401) {
    setText(connectionError, "");
    setSignedIn(false);
    return;
  }
  if (error) {
    setText(connectionError, `${error.message} This page will keep trying.`);
    pollTimer = setTimeout(refreshJobs, ERROR_POLL_INTERVAL_MS);
    return;
  }
  // When the service is reachable again, clear every network error that the outage caused.
  if (connectionError.textContent) {
    for (const messageElement of [connectionError, ...$$(".network-error")]) setText(messageElement, "");
  }
  setSignedIn(true);
  renderJobList(jobs, hasMore);
  const isIdle = jobs.every((job) => job.finished_at);
  pollTimer = setTimeout(refreshJobs, isIdle ? IDLE_POLL_INTERVAL_MS : ACTIVE_POLL_INTERVAL_MS);
}

$("#load-more").onclick = () => {
  requestedJobCount += PAGE_SIZE;
  refreshJobs();
};
