// Entry point of the home page.
import { clearApiKey, setApiKey } from "./api.js";
import { $, showError } from "./dom.js";
import { refreshJobs } from "./jobs.js";
import { openLinkedResult } from "./results.js";
import "./submit.js";

async function loadPage() {
  await refreshJobs();
  const isSignedIn = !$("main").hidden;
  if (isSignedIn) await openLinkedResult().catch((error) => showError($("#linked-result"), error));
}

// Without a visible upload row there is nothing to confirm: its owner has signed out.
const isUploading = () => !$("main").hidden && Boolean($("#uploads > li"));

$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  setApiKey($("#api-key").value.trim());
  $("#api-key").select();
  showError($("#sign-in"), null);
  loadPage();
};
// Reloading also clears the previous owner's jobs and selected files from the page.
$("#sign-out").onclick = () => {
  if (isUploading() && !confirm("Sign out, and cancel the upload?")) return;
  clearApiKey();
  $("main").hidden = true;
  location.reload();
};
addEventListener("beforeunload", (event) => {
  if (isUploading()) event.preventDefault();
});
addEventListener("hashchange", loadPage);
loadPage();
