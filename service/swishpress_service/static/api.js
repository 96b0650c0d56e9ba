// HTTP requests to the service, authenticated with the user's API key.
import { createElement } from "./dom.js";

const DEFAULT_TIMEOUT_MS = 60_000;

export const getApiKey = () => sessionStorage.getItem("key");
export const setApiKey = (key) => sessionStorage.setItem("key", key);
export const clearApiKey = () => sessionStorage.removeItem("key");

// `status` is the HTTP status, or 0 for a network error.
const createRequestError = (message, status) => Object.assign(new Error(message), { status });

async function parseErrorResponse({ status, response }) {
  // The body is not JSON if a proxy sent its own error page.
  const problem = await response?.text().then(JSON.parse).catch(() => null);
  return createRequestError(problem?.detail ?? `The request failed with status ${status}.`, status);
}

// Resolves to the response body. It uses XMLHttpRequest because fetch cannot report upload progress.
// A request without a `body` fails after `timeoutMs` without receiving data. An upload has a Cancel button instead.
export function requestBlob(method, path, options = {}) {
  const { body, headers = {}, onUploadProgress, signal, timeoutMs = DEFAULT_TIMEOUT_MS } = options;
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.responseType = "blob";
    request.open(method, path);
    // setRequestHeader throws on characters such as curly quotes. No valid key contains one, so replace them with a
    // character that is also invalid, and let the service respond with 401.
    const apiKey = getApiKey()?.replace(/[^!-~]/g, "\xff");
    if (apiKey) request.setRequestHeader("Authorization", `Bearer ${apiKey}`);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    if (onUploadProgress) request.upload.onprogress = onUploadProgress;
    if (signal) signal.onabort = () => request.abort();
    request.onload = async () => {
      if (request.status < 300) resolve(request.response);
      else reject(await parseErrorResponse(request));
    };
    request.onerror = () => reject(createRequestError("The service cannot be reached.", 0));
    request.onabort = () => reject(createRequestError("The upload was cancelled."));

    let timer;
    function restartTimer() {
      clearTimeout(timer);
      timer = setTimeout(() => {
        reject(createRequestError(`The service did not respond for ${timeoutMs / 1000} seconds.`, 0));
        request.abort();
      }, timeoutMs);
    }
    if (!body) request.onloadstart = request.onprogress = restartTimer;
    request.onloadend = () => clearTimeout(timer);
    request.send(body);
  });
}

export async function requestJson(method, path, options) {
  const blob = await requestBlob(method, path, options);
  return JSON.parse(await blob.text());
}

export function saveBlob(blob, fileName) {
  const link = createElement("a", { href: URL.createObjectURL(blob), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export const downloadFile = async (path, fileName) => saveBlob(await requestBlob("GET", path), fileName);
