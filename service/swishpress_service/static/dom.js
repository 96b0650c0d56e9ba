// DOM and formatting helpers. User-supplied text is only ever assigned to textContent, never parsed as HTML.
export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
export const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const cloneTemplate = (id) => $(`template#${id}`).content.firstElementChild.cloneNode(true);
export const formatCount = (count) => count.toLocaleString("en");

// Skips unchanged text, because assigning it clears the user's selection and makes a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const notifyScreenReader = (text) => setText($("#live-region"), text);

// Shows `error` in the .error-message element of `container`, or clears that element if `error` is null.
export function showError(container, error) {
  const messageElement = $(".error-message", container);
  messageElement.textContent = error?.message ?? "";
  messageElement.classList.toggle("network-error", error?.status === 0);
  if (error) messageElement.scrollIntoView({ block: "nearest" });
}

// Runs `action` unless `button` is already running one, and shows any error in `errorContainer`.
// It sets aria-disabled, because a button with the disabled attribute loses keyboard focus.
export async function runButtonAction(button, errorContainer, action) {
  if (button.ariaDisabled) return;
  button.ariaDisabled = "true";
  showError(errorContainer, null);
  try {
    await action();
  } catch (error) {
    showError(errorContainer, error);
  }
  button.ariaDisabled = null;
}

export function formatBytes(byteCount) {
  const exponent = Math.min(3, Math.floor(Math.log10(byteCount || 1) / 3));
  return `${Number((byteCount / 1000 ** exponent).toPrecision(3))} ${["bytes", "kB", "MB", "GB"][exponent]}`;
}
