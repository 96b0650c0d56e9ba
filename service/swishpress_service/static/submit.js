// Submits the form as a job. An idempotency key prevents duplicate jobs.
import { requestJson } from "./api.js";
import { $, runButtonAction, showError } from "./dom.js";
import { requireReadableFiles, selectedFiles } from "./files.js";
import { addSubmittedJob, isDeletedOrCancelled, refreshJobs } from "./jobs.js";
import { getJobKind, isFieldInUse, toRequestField } from "./kind.js";
import { appendOptions, findOptionNames, focusField } from "./options.js";
import { addUploadRow, removeRow } from "./row.js";

const REQUIRED_FILES = { model: "a model", candidate: "a candidate", dataset: "a data file" };
const form = $("#new-job");
const footer = $("footer", form);
// The form's current contents: `idempotencyKey`, and `jobId` once the service has accepted the job.
let currentSubmission;

function resetSubmission() {
  currentSubmission = { idempotencyKey: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  setSubmitStatus("");
}

function setSubmitStatus(text, { canResubmit = false } = {}) {
  $("#submit-status").textContent = text;
  $("#resubmit").hidden = !canResubmit;
}

function requireInputFiles() {
  for (const [field, description] of Object.entries(REQUIRED_FILES)) {
    if (!isFieldInUse(field) || selectedFiles[field].length || form.elements[`${field}_uri`].value) continue;
    throw Object.assign(new Error(`Choose ${description} first.`), { field });
  }
}

async function postJob(idempotencyKey) {
  const body = new FormData();
  for (const [field, files] of Object.entries(selectedFiles)) {
    if (!isFieldInUse(field)) continue;
    for (const file of files) body.append(toRequestField(field), file);
  }
  appendOptions(body);
  const { row, onUploadProgress, signal } = addUploadRow(body);
  const headers = { "Idempotency-Key": idempotencyKey };
  try {
    return await requestJson("POST", getJobKind(), { body, headers, onUploadProgress, signal });
  } catch (error) {
    // The browser reports a file that changed during the upload as a network error, so check for that first.
    await requireReadableFiles();
    throw error;
  } finally {
    removeRow(row);
  }
}

async function submitJob() {
  requireInputFiles();
  await requireReadableFiles();
  const previousJobId = currentSubmission.jobId;
  if (previousJobId && !isDeletedOrCancelled(previousJobId)) {
    setSubmitStatus(`Already submitted, as job ${previousJobId.slice(0, 8)}.`, { canResubmit: true });
    return;
  }
  if (previousJobId) resetSubmission();
  // Editing the form during the upload replaces `currentSubmission`, so keep a reference to this one.
  const submission = currentSubmission;
  setSubmitStatus("Uploading…");
  const job = await postJob(submission.idempotencyKey);
  submission.jobId = job.id;
  setSubmitStatus(`Submitted as job ${job.id.slice(0, 8)}.`);
  addSubmittedJob(job);
}

function handleSubmitError(error) {
  const invalidField = error.status === 422 ? findOptionNames(error.message)[0] : error.field;
  if (invalidField) focusField(invalidField);
  setSubmitStatus("");
  refreshJobs();
  throw error;
}

form.onsubmit = (event) => {
  event.preventDefault();
  runButtonAction($(".primary", footer), footer, () => submitJob().catch(handleSubmitError));
};
$("#resubmit").onclick = () => {
  resetSubmission();
  $(".primary", footer).focus();
  form.requestSubmit();
};
for (const eventType of ["input", "fileschange"]) {
  form.addEventListener(eventType, () => {
    resetSubmission();
    showError(footer, null);
  });
}
resetSubmission();
