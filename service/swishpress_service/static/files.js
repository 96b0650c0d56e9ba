// File selection. Files are stored here and not in the <input> elements, so that each can be removed or reselected.
import { $, $$, cloneTemplate, formatBytes, notifyScreenReader, showError } from "./dom.js";

// Keyed by form field. Each change dispatches a bubbling "fileschange" event on the field's input.
export const selectedFiles = {
  model: [],
  model_data: [],
  candidate: [],
  candidate_data: [],
  dataset: [],
  eval_dataset: [],
};

const getFileInput = (field) => $(`[type=file][name=${field}]`);
const getDropZone = (field) => getFileInput(field).closest(".drop-zone");
const isExternalDataField = (field) => field.endsWith("_data");
const isOnnxFile = (file) => /\.onnx$/i.test(file.name);
const isExternalDataFile = (file) => /[._]data$/i.test(file.name);
const formatFileNames = (files) => new Intl.ListFormat("en").format(files.map((file) => file.name));

function createFileItem(field, file) {
  const item = cloneTemplate("file");
  $(".name", item).textContent = file.name;
  $("small", item).textContent = `${isExternalDataField(field) ? "external data, " : ""}${formatBytes(file.size)}`;
  $("button", item).ariaLabel = `Remove ${file.name}`;
  $("button", item).onclick = () => {
    removeFile(field, file);
    getFileInput(field).focus();
    notifyScreenReader(`Removed ${file.name}.`);
  };
  return item;
}

function setFiles(field, files) {
  selectedFiles[field] = files;
  $(`[data-files=${field}]`).replaceChildren(...files.map((file) => createFileItem(field, file)));
  getFileInput(field).dispatchEvent(new CustomEvent("fileschange", { bubbles: true }));
}

function removeFile(field, removedFile) {
  setFiles(field, selectedFiles[field].filter((file) => file !== removedFile));
}

// A new file replaces a selected file of the same name.
function addExternalDataFiles(field, files) {
  const models = files.filter(isOnnxFile);
  if (models.length) throw new Error(`A job takes one model, so ${formatFileNames(models)} cannot be external data.`);
  const newNames = new Set(files.map((file) => file.name));
  const retainedFiles = selectedFiles[field].filter((file) => !newNames.has(file.name));
  setFiles(field, [...retainedFiles, ...files]);
}

// A model can be selected or dropped together with its external data files.
function findModelFiles(files) {
  return files.some(isOnnxFile) ? files.filter(isOnnxFile) : files.filter((file) => !isExternalDataFile(file));
}

function addFiles(field, files) {
  if (isExternalDataField(field)) return addExternalDataFiles(field, files);
  const primaryFiles = `${field}_data` in selectedFiles ? findModelFiles(files) : files;
  const externalDataFiles = files.filter((file) => !primaryFiles.includes(file));
  if (primaryFiles.length > 1) {
    throw new Error(`${field} takes one file. Choose one of ${formatFileNames(primaryFiles)}.`);
  }
  if (primaryFiles.length) setFiles(field, primaryFiles);
  if (externalDataFiles.length) addExternalDataFiles(`${field}_data`, externalDataFiles);
}

function handleFileSelection(field, fileList) {
  showError(getDropZone(field), null);
  try {
    if (fileList.length) addFiles(field, [...fileList]);
  } catch (error) {
    showError(getDropZone(field), error);
  }
}

// A browser cannot read a file that was modified after it was selected. Deselect such a file, and throw.
export async function requireReadableFiles() {
  for (const [field, files] of Object.entries(selectedFiles)) {
    for (const file of files) {
      await file.slice(0, 1).arrayBuffer().catch(() => {
        removeFile(field, file);
        const message = `${file.name} has changed or moved since you chose it. Choose it again.`;
        throw Object.assign(new Error(message), { field });
      });
    }
  }
}

for (const input of $$("[type=file]")) {
  input.onchange = () => {
    handleFileSelection(input.name, input.files);
    input.value = "";
  };
}
for (const dropZone of $$(".drop-zone")) {
  dropZone.ondragover = () => dropZone.classList.add("dragged-over");
  dropZone.ondragleave = () => dropZone.classList.remove("dragged-over");
  dropZone.ondrop = (event) => {
    dropZone.classList.remove("dragged-over");
    handleFileSelection($("input", dropZone).name, event.dataTransfer.files);
  };
}
// By default, the browser navigates to a file that is dropped on the page.
for (const eventType of ["dragover", "drop"]) {
  addEventListener(eventType, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
