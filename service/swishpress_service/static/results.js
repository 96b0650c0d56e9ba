// Downloads a finished job's files, and shows its report in a dialog.
import { downloadFile, requestBlob, requestJson, saveBlob } from "./api.js";
import { $, $$, createElement, runButtonAction, setText, showError } from "./dom.js";
import { getJobName } from "./row.js";

// A browser that opens a result's URL without a key is forwarded to this page, with the path as the URL fragment.
const RESULT_FRAGMENT_PATTERN = /^#jobs\/(\w+)\/(?:(report\.html)|(?:candidates\/(\d+)\/)?(model_data|model))/;
const dialog = $("#report");

const getModelStem = (job) => getJobName(job).replace(/\.[^.]*$/, "");
const getApiPath = (job, link) => `jobs/${job.id}/${link.getAttribute("href").match(/candidates\/\d+\/\w+$/)}`;

export async function downloadModel(job) {
  await downloadFile(`jobs/${job.id}/model`, `${getModelStem(job)}.compressed.onnx`);
  const { candidates } = job.report ?? (await requestJson("GET", `jobs/${job.id}`)).report;
  // The model references its external data file by name, so that file must not be renamed.
  const externalData = candidates.find((candidate) => candidate.delivered).side_file;
  if (externalData) await downloadFile(`jobs/${job.id}/model_data`, externalData.name);
}

// The links get this page's URL, because the service may not know its own behind a proxy.
function saveReport(job, html) {
  const reportDocument = new DOMParser().parseFromString(html, "text/html");
  for (const link of $$("a[download]", reportDocument)) link.href = new URL(getApiPath(job, link), location.href);
  const blob = new Blob([`<!doctype html>\n${reportDocument.documentElement.outerHTML}`], { type: "text/html" });
  saveBlob(blob, `${getModelStem(job)}.report.html`);
}

// `candidateIndex` is undefined for the delivered model. `route` is "model" or "model_data".
function getFileName(job, candidateIndex, route) {
  if (route === "model") return `${getModelStem(job)}.${candidateIndex ? `candidate-${candidateIndex}` : "compressed"}.onnx`;
  const { candidates } = job.report;
  return (candidateIndex ? candidates[Number(candidateIndex)] : candidates.find(({ delivered }) => delivered)).side_file.name;
}

// Shows the report, or downloads the file, that the URL fragment names. Call it after sign-in.
export async function openLinkedResult() {
  const [fragment, jobId, reportRoute, candidateIndex, fileRoute] = RESULT_FRAGMENT_PATTERN.exec(location.hash) ?? [];
  if (!fragment) return;
  history.replaceState(null, "", location.pathname);
  const statusElement = $("#linked-result [role=status]");
  showError($("#linked-result"), null);
  setText(statusElement, "");
  const job = await requestJson("GET", `jobs/${jobId}?full=true`);
  if (reportRoute) return showReport(job);
  setText(statusElement, "Downloading…");
  const blob = await requestBlob("GET", fragment.slice(1)).finally(() => setText(statusElement, ""));
  const fileName = getFileName(job, candidateIndex, fileRoute);
  saveBlob(blob, fileName);
  setText(statusElement, `Downloaded ${fileName}.`);
}

export async function showReport(job) {
  const html = await (await requestBlob("GET", `jobs/${job.id}/report.html`)).text();
  // Create a new iframe each time, because Chromium does not paint a sandboxed iframe that was hidden.
  // The sandbox blocks scripts.
  const frame = createElement("iframe", { title: "Report", sandbox: "allow-same-origin", srcdoc: html });
  frame.onload = () => {
    frame.contentDocument.onkeydown = (event) => {
      if (event.key === "Escape") dialog.close();
    };
    // A link cannot send the Authorization header, so intercept clicks and request the file from this page.
    for (const link of $$("a[download]", frame.contentDocument)) {
      link.onclick = (event) => {
        event.preventDefault();
        runButtonAction(link, dialog, () => downloadFile(getApiPath(job, link), link.download));
      };
    }
  };
  $("#save-report").onclick = () => saveReport(job, html);
  showError(dialog, null);
  $("iframe", dialog)?.remove();
  dialog.showModal();
  dialog.append(frame);
}
