// The kind of job that the form submits. An element with a data-kind attribute is shown only for that kind.
import { $, $$ } from "./dom.js";

const form = $("#new-job");

export const getJobKind = () => form.elements.kind.value;
export const isFieldInUse = (name) => !form.elements[name].closest("[data-kind][hidden]");
// POST /verify calls the model `original`, in the fields for its file, its external data and its URI.
export const toRequestField = (name) => (getJobKind() === "verify" ? name.replace(/^model/, "original") : name);

function showFieldsOfKind() {
  for (const element of $$("[data-kind]", form)) {
    element.hidden = element.dataset.kind !== getJobKind();
    // An invalid value in a hidden field would block the submission, unless the field is disabled.
    for (const control of $$("input, select", element)) control.disabled = element.hidden;
  }
}

$("#kind-choices").onchange = showFieldsOfKind;
showFieldsOfKind();
