// Switches between the sign-in form and the main content.
import { getApiKey } from "./api.js";
import { $, showError } from "./dom.js";

// The key of the owner whose files, options and jobs are on the page. It is undefined until the first sign-in.
let pageApiKey;

export function setSignedIn(isSignedIn) {
  if (isSignedIn && pageApiKey !== undefined && pageApiKey !== getApiKey()) {
    $("main").hidden = true;
    location.reload();
    return;
  }
  if (isSignedIn) pageApiKey = getApiKey();
  else $("#report").close();
  const signInForm = $("#sign-in");
  const wasFormVisible = !signInForm.hidden;
  signInForm.hidden = isSignedIn;
  $("main").hidden = !isSignedIn;
  $("#sign-out").hidden = !(isSignedIn && getApiKey());
  showError(signInForm, !isSignedIn && getApiKey() ? new Error("The API key was not accepted.") : null);
  if (!isSignedIn) $("#api-key").focus();
  else if (wasFormVisible) $("#new-job-title").focus();
}
