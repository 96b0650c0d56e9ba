"""Visibility and contrast checks on screenshots. The DOM is not enough, because it includes unpainted text."""

import io
import itertools

import numpy as np
from PIL import Image
from playwright.sync_api import expect

# The WCAG AA minimum for normal-size text.
_MIN_CONTRAST_RATIO = 4.5
_MIN_LINE_HEIGHT_PIXELS = 11
_TIMEOUT_MS = 30_000
_SRGB_LEVELS = np.arange(256) / 255
_SRGB_TO_LINEAR = np.where(_SRGB_LEVELS <= 0.04045, _SRGB_LEVELS / 12.92, ((_SRGB_LEVELS + 0.055) / 1.055) ** 2.4)
_LIST_TEXT_BOXES_SCRIPT = """() => {
  const textBoxes = [];
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode;
    const parent = node.parentElement;
    const isCollapsed = parent.matches("details:not([open])");
    if (!node.data.trim() || isCollapsed || !parent.checkVisibility() || parent.closest(".visually-hidden")) continue;
    const range = new Range();
    range.selectNodeContents(node);
    for (const box of range.getClientRects()) if (box.width > 5) textBoxes.push({ ...box.toJSON(), text: node.data });
  }
  return textBoxes;
}"""
_IS_TOPMOST_SCRIPT = """node => {
  const box = node.getBoundingClientRect();
  const centreX = box.left + box.width / 2;
  return [box.top + 3, box.bottom - 3].every(y => node.contains(document.elementFromPoint(centreX, y)));
}"""


def _capture_pixels(page, clip=None):
    return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=clip, caret="initial"))).convert("RGB"))


def _compute_contrast_ratio(pixels):
    luminance = _SRGB_TO_LINEAR[pixels] @ [0.2126, 0.7152, 0.0722]
    return (luminance.max() + 0.05) / (luminance.min() + 0.05)


def assert_visible(locator, text=None):
    """Wait until `locator` contains `text`, then assert that it is in the viewport, uncovered and legible."""
    if text is not None:
        expect(locator).to_contain_text(text, use_inner_text=True, timeout=_TIMEOUT_MS)
    expect(locator).to_be_in_viewport(ratio=0.99, timeout=_TIMEOUT_MS)
    assert locator.evaluate(_IS_TOPMOST_SCRIPT), f"another element covers {locator}"
    contrast_ratio = _compute_contrast_ratio(_capture_pixels(locator.page, locator.bounding_box()))
    assert contrast_ratio >= _MIN_CONTRAST_RATIO, f"{locator} is blank or has low contrast"


def _is_overlapping(first_box, second_box):
    overlap_width = min(first_box["right"], second_box["right"]) - max(first_box["left"], second_box["left"])
    overlap_height = min(first_box["bottom"], second_box["bottom"]) - max(first_box["top"], second_box["top"])
    return overlap_width > 1 and overlap_height > 0.3 * min(first_box["height"], second_box["height"])


def find_unreadable_text(page):
    """List each line of text on the page that is clipped, too small, low in contrast, or overlaps another line."""
    viewport = page.viewport_size
    page.set_viewport_size(viewport | {"height": page.evaluate("document.documentElement.scrollHeight")})
    text_boxes = page.evaluate(_LIST_TEXT_BOXES_SCRIPT)
    pixels = _capture_pixels(page)
    pixel_ratio = page.evaluate("devicePixelRatio")
    page.set_viewport_size(viewport)
    assert text_boxes

    defects = [
        ("overlap", first_box["text"], second_box["text"])
        for first_box, second_box in itertools.combinations(text_boxes, 2)
        if _is_overlapping(first_box, second_box)
    ]
    for box in text_boxes:
        left, top, right, bottom = (round(pixel_ratio * box[side]) for side in ("left", "top", "right", "bottom"))
        if box["left"] < 0 or box["right"] > viewport["width"]:
            defects.append(("clipped", box["text"]))
        elif box["height"] < _MIN_LINE_HEIGHT_PIXELS:
            defects.append(("too small", box["text"]))
        elif (contrast_ratio := _compute_contrast_ratio(pixels[top:bottom, left:right])) < _MIN_CONTRAST_RATIO:
            defects.append((f"contrast {contrast_ratio:.1f}", box["text"]))
    return defects
