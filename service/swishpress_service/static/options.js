// The form's option fields: their values, their column pickers, and navigation to a field that an error names.
import { readColumnNames } from "./columns.js";
import { $, $$, createElement, formatCount } from "./dom.js";
import { selectedFiles } from "./files.js";
import { getJobKind, isFieldInUse, toRequestField } from "./kind.js";

const MAX_COLUMN_BUTTONS = 1000;
const form = $("#new-job");
const optionInputs = $$(".option [name]", form);
const isListInput = (input) => "list" in input.dataset;
// The options whose values name the columns or the labels of one table.
const tableInputs = [...$$(".column-picker").map(({ dataset }) => form.elements[dataset.option]), form.elements.classes];
let columnNames = [];
// The file name and the column names of the last selected table, as JSON.
let tableSignature;

// A list input holds comma-separated names, or a JSON array if a name contains a comma. Other inputs hold one value.
function parseInputValues(input) {
  const text = input.value.trim();
  if (!text) return [];
  if (!isListInput(input) || columnNames.includes(text)) return [text];
  try {
    if (text.startsWith("[")) return JSON.parse(text).map(String);
  } catch {
    // The text is not JSON, so the bracket is part of a name.
  }
  return text.split(",").map((name) => name.trim()).filter(Boolean);
}

export function appendOptions(formData) {
  if (getJobKind() === "compress") formData.append("goal", form.elements.goal.value);
  for (const input of optionInputs.filter(({ name }) => isFieldInUse(name))) {
    for (const value of parseInputValues(input)) {
      // The service parses each list value as JSON if it can, so wrap it in an array to preserve a name such as [1].
      formData.append(toRequestField(input.name), isListInput(input) ? JSON.stringify([value]) : value);
    }
  }
}

// Returns the option names that occur as whole words in `message`. Quoted text is skipped: it is a user's identifier.
export function findOptionNames(message) {
  const words = message.replace(/(?<!\w)'[^']*'/g, "").split(/\W+/);
  return [...new Set(words)].filter((word) => optionInputs.some((input) => input.name === word));
}

export function focusField(name) {
  const input = form.elements[name];
  expandSection(input);
  input.focus();
  input.scrollIntoView({ block: "center" });
}

function expandSection(input) {
  input.closest("details")?.setAttribute("open", "");
}

function toggleColumn(input, columnName) {
  let names = parseInputValues(input);
  if (names.includes(columnName)) names = names.filter((name) => name !== columnName);
  else names = isListInput(input) ? [...names, columnName] : [columnName];
  const requiresJson = isListInput(input) && names.some((name) => /,|^\[/.test(name));
  input.value = requiresJson ? JSON.stringify(names) : names.join(", ");
  input.dispatchEvent(new Event("input", { bubbles: true }));
}

function markSelectedColumns(picker) {
  const selectedNames = new Set(parseInputValues(form.elements[picker.dataset.option]));
  for (const button of picker.children) button.ariaPressed = selectedNames.has(button.textContent);
}

function formatColumnHint(columnCount) {
  if (!columnCount) return "This file's columns cannot be listed here, so type the label's name in target.";
  const hint = `${formatCount(columnCount)} column${columnCount > 1 ? "s" : ""}. Select the label under target.`;
  if (columnCount <= MAX_COLUMN_BUTTONS) return hint;
  return `${hint} The first and last ${MAX_COLUMN_BUTTONS / 2} are shown; type any other name.`;
}

const createColumnButton = (name, index) =>
  createElement("button", { type: "button", textContent: name, tabIndex: index === 0 ? 0 : -1 });

// Returns whether any option was cleared. A corrected copy of the previous table keeps its options.
function clearOptionsOfPreviousTable(file, names) {
  const previousSignature = tableSignature;
  tableSignature = JSON.stringify([file.name, names]);
  if (!previousSignature || previousSignature === tableSignature) return false;
  const filledInputs = tableInputs.filter((input) => input.value);
  for (const input of filledInputs) input.value = "";
  return filledInputs.length > 0;
}

async function updateColumnPickers() {
  const [file] = selectedFiles.dataset;
  const names = file ? await readColumnNames(file) : [];
  // The user selected another file while this one was being read.
  if (file !== selectedFiles.dataset[0]) return;
  columnNames = names;
  // Show both ends of a wide table, because the label is almost always at one end.
  const visibleNames = names.filter((_, index) => Math.min(index, names.length - 1 - index) < MAX_COLUMN_BUTTONS / 2);
  const notice = file && clearOptionsOfPreviousTable(file, names) ? "The previous table's options were cleared. " : "";
  $("#column-hint").textContent = file ? notice + formatColumnHint(names.length) : "";
  for (const picker of $$(".column-picker")) {
    picker.replaceChildren(...visibleNames.map(createColumnButton));
    picker.hidden = !visibleNames.length;
    markSelectedColumns(picker);
  }
}

for (const picker of $$(".column-picker")) {
  const input = form.elements[picker.dataset.option];
  input.oninput = () => markSelectedColumns(picker);
  picker.onclick = ({ target }) => {
    if (target !== picker) toggleColumn(input, target.textContent);
  };
  // Roving tabindex: a picker is a single tab stop, and the arrow keys move between its buttons.
  picker.onkeydown = (event) => {
    const nextButton = {
      ArrowLeft: event.target.previousSibling,
      ArrowRight: event.target.nextSibling,
      Home: picker.firstChild,
      End: picker.lastChild,
    }[event.key];
    if (!nextButton) return;
    event.preventDefault();
    for (const button of picker.children) button.tabIndex = button === nextButton ? 0 : -1;
    nextButton.focus();
  };
}

const toleranceInput = form.elements.tolerance;
const defaultTolerance = toleranceInput.placeholder;
function updateGoalHints() {
  const isClosest = getJobKind() === "compress" && form.elements.goal.value === "closest";
  toleranceInput.placeholder = isClosest ? "none" : defaultTolerance;
  if (isClosest) expandSection(form.elements.max_bytes);
}
for (const choices of $$("#goal-choices, #kind-choices")) choices.addEventListener("change", updateGoalHints);
form.elements.dataset.addEventListener("fileschange", updateColumnPickers);
// The browser cannot show its validation message for a field in a collapsed section.
form.addEventListener("invalid", ({ target }) => expandSection(target), true);
