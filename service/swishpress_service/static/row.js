// Renders a job, or an upload in progress, as a row of the job list.
import { $, $$, cloneTemplate, createElement, formatBytes, formatCount, setText } from "./dom.js";
import { findOptionNames, focusField } from "./options.js";

const DATE_FORMAT = { dateStyle: "medium", timeStyle: "short" };
const MAX_VISIBLE_LABELS = 5;
const VARIANT_BY_STATUS = { succeeded: "success", failed: "error", running: "active" };

const getUploadName = (job, field) => job.uploads.find((upload) => upload.field === field)?.name;
export const getJobName = (job) => getUploadName(job, job.kind === "verify" ? "candidate" : "model");
export const hasReport = (job) => job.status === "succeeded" || job.error?.code === "tolerance_not_met";

// A job that succeeded gets a warning badge if its report does not recommend or confirm the result.
export function getStatusBadge({ status, report }) {
  if (status === "succeeded") {
    if (report?.recommended === false) return { text: "succeeded, not recommended", variant: "warning" };
    if (report?.verdict === "inconclusive") return { text: "succeeded, not confirmed", variant: "warning" };
  }
  return { text: status, variant: VARIANT_BY_STATUS[status] ?? "" };
}

function formatStage({ status, position, progress, finish_requested }) {
  if (status === "queued") {
    if (position > 1) return `Number ${formatCount(position)} in the queue`;
    return position ? "Next in the queue" : "Waiting for a worker";
  }
  const stage = finish_requested ? "Finishing" : `${Math.floor(100 * progress.fraction)}%, ${progress.stage}`;
  if (!progress.best_multiplications) return stage;
  return `${stage}. Best so far: ${formatCount(progress.best_multiplications)} multiplications`;
}

function formatLabels({ options, report }) {
  const labels = report?.data.targets ?? options.target;
  if (!labels.length) return report ? "none" : "not specified";
  const text = labels.slice(0, MAX_VISIBLE_LABELS).join(", ");
  return labels.length > MAX_VISIBLE_LABELS ? `${text}, and more` : text;
}

// Returns [term, value] pairs. A pair whose value is undefined is not rendered.
function listJobProperties(job) {
  return [
    ["verified against", getUploadName(job, "original")],
    ["data", getUploadName(job, "dataset")],
    ["evaluation data", getUploadName(job, "eval_dataset")],
    ["label", formatLabels(job)],
    ["goal", job.kind === "verify" ? undefined : job.options.goal],
    ["submitted", new Date(job.created_at).toLocaleString(undefined, DATE_FORMAT)],
    ...Object.entries(job.metadata),
    ["id", job.id],
  ];
}

// Skips the replacement if the text is unchanged, which preserves the user's selection and focus.
function updateChildren(parent, children) {
  if (parent.textContent !== children.map((child) => child.textContent).join("")) parent.replaceChildren(...children);
}

function createPropertyElement([term, value]) {
  const element = createElement("div");
  element.append(createElement("dt", { textContent: term }), createElement("dd", { textContent: value }));
  return element;
}

function renderRow(row, { name, properties, badge, fraction, stage = "", availableActions }) {
  setText($(".name", row), name);
  setText($(".status", row), badge.text);
  $(".status", row).dataset.variant = badge.variant;
  updateChildren($("dl", row), properties.filter(([, value]) => value !== undefined).map(createPropertyElement));
  $(".job-progress", row).hidden = !stage;
  Object.assign($("progress", row), { value: fraction ?? 0, hidden: fraction === undefined });
  setText($(".stage", row), stage);
  for (const button of $$("[data-action]", row)) {
    const isAvailable = availableActions[button.dataset.action];
    if (!isAvailable && button === document.activeElement) row.focus({ preventScroll: true });
    button.hidden = !isAvailable;
  }
}

export function renderJob(row, job) {
  const { status, error, report } = job;
  const isActive = !job.finished_at;
  renderRow(row, {
    name: getJobName(job),
    properties: listJobProperties(job),
    badge: getStatusBadge(job),
    fraction: status === "running" ? job.progress.fraction : undefined,
    stage: isActive ? formatStage(job) : "",
    availableActions: {
      download: job.kind !== "verify" && status === "succeeded",
      report: hasReport(job),
      finish: job.kind !== "verify" && status === "running" && !job.finish_requested,
      cancel: isActive,
      delete: !isActive,
    },
  });
  setText($(".detail", row), error?.detail ?? report?.summary ?? "");
  const warningItems = report?.warnings.map((text) => createElement("li", { textContent: `Warning: ${text}` }));
  updateChildren($(".warnings", row), warningItems ?? []);
  // The remedies are in order of preference, whereas the error's text starts with the limit that was missed.
  const optionButtons = findOptionNames(report?.remedies?.join(" ") ?? error?.detail ?? "").map((name) =>
    createElement("button", { textContent: `Set ${name}`, onclick: () => focusField(name) }),
  );
  updateChildren($(".option-buttons", row), optionButtons);
}

// Adds a row for an upload in progress. Returns the row, and the progress callback and abort signal for its request.
export function addUploadRow(formData) {
  const row = cloneTemplate("job");
  const abortController = new AbortController();
  const getSourceName = (field) => formData.get(field)?.name ?? formData.get(`${field}_uri`);
  const onUploadProgress = ({ loaded, total }) =>
    renderRow(row, {
      name: getSourceName("candidate") ?? getSourceName("model"),
      properties: [["data", getSourceName("dataset")]],
      badge: { text: "uploading", variant: "active" },
      fraction: loaded / (total || 1),
      stage: total ? `${formatBytes(loaded)} of ${formatBytes(total)} sent` : "Starting",
      // After the last byte is sent, the service creates the job even if the request is aborted.
      availableActions: { cancel: !total || loaded < total },
    });
  onUploadProgress({ loaded: 0, total: 0 });
  $("[data-action=cancel]", row).onclick = () => abortController.abort();
  $("#uploads").append(row);
  return { row, onUploadProgress, signal: abortController.signal };
}

export function removeRow(row) {
  const nextFocusTarget = row.nextElementSibling ?? row.previousElementSibling ?? $("#jobs-title");
  if (row.contains(document.activeElement)) nextFocusTarget.focus();
  row.remove();
}
