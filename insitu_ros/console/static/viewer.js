// The live image with its detections, and the selection of a box or a track in it.
// A normalized box is [x, y, width, height] as fractions of the image's size.

import { cloneTemplate, getElement, reconcileChildren } from "./dom.js";

// Lengths are fractions of the image's size.
const MIN_BOX_SIZE = 0.02; // a smaller drag counts as a click
const KEYBOARD_STEP = 0.02;
const DEFAULT_BOX = [0.36, 0.32, 0.28, 0.36]; // centered
const LABEL_INSIDE_MAX_Y = 0.07; // a label above a box this near the top would be clipped
const LABEL_RIGHT_MIN_X = 0.8; // a left-aligned label on a box this far right would be clipped

const MAX_TRACK_Z_INDEX = 999; // below the selection's z-index in viewer.css
const DIRECTION_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const viewer = getElement("viewer");
const selectionBox = getElement("selection-box");

/** The displayed {camera, stamp, size, image, detections}, or null. */
export let currentFrame = null;

/** {box} with a normalized box, {track} with a detection, or null. */
export let selection = null;

/** Dispatches "selectionchange" on every change, and "selectioncommit" when the user has finished selecting. */
export const events = new EventTarget();

const clamp = (value, min, max) => Math.min(max, Math.max(min, value));
const normalizeBox = ([x, y, w, h], [width, height]) => [x / width, y / height, w / width, h / height];

/** Convert a normalized box to whole pixels of the current frame. */
export function denormalizeBox([x, y, w, h]) {
  const [width, height] = currentFrame.size;
  return [x * width, y * height, w * width, h * height].map(Math.floor);
}

export function setSelection(newSelection) {
  selection = newSelection;
  selectionBox.hidden = !selection?.box;
  if (selection?.box) setElementBox(selectionBox, selection.box);
  if (currentFrame) renderDetections();
  events.dispatchEvent(new Event("selectionchange"));
}

export function selectDefaultBox() {
  setSelection({ box: DEFAULT_BOX });
  selectionBox.focus();
  events.dispatchEvent(new Event("selectionchange")); // again, since the hint depends on the focus
}

function commitSelection(newSelection) {
  setSelection(newSelection);
  if (newSelection) events.dispatchEvent(new Event("selectioncommit"));
}

export async function renderFrame(frame) {
  if (frame) {
    const [width, height] = frame.size;
    const image = getElement("frame-image");
    image.src = frame.image;
    await image.decode().catch(() => {}); // so that the boxes do not move before the image does
    viewer.style.setProperty("--aspect-ratio", width / height);
    getElement("masks").setAttribute("viewBox", `0 0 ${width} ${height}`);
  }
  currentFrame = frame;
  viewer.classList.toggle("blank", !frame);
  if (!frame) return;
  // A selected track that is missing from this frame stays selected, since it may be briefly occluded.
  const selectedTrack = frame.detections.find(isSelected);
  if (selectedTrack && selectedTrack.name !== selection.track.name) setSelection({ track: selectedTrack });
  else renderDetections();
}

function isSelected(detection) {
  return detection.track_id === selection?.track?.track_id;
}

function renderDetections() {
  const detections = currentFrame.detections.toSorted((a, b) => a.track_id - b.track_id);
  const getKey = (detection) => detection.track_id;
  reconcileChildren(getElement("masks"), detections, {
    getKey,
    createChild: () => document.createElementNS("http://www.w3.org/2000/svg", "path"),
    updateChild: renderMask,
  });
  reconcileChildren(getElement("tracks"), detections, {
    getKey,
    createChild: () => cloneTemplate("track-template"),
    updateChild: renderTrack,
  });
}

function renderMask(path, detection) {
  path.setAttribute("d", detection.mask_path);
  path.style.setProperty("--color", detection.color);
}

function renderTrack(button, detection) {
  const box = normalizeBox(detection.box, currentFrame.size);
  const [x, y, width, height] = box;
  setElementBox(button, box);
  button.detection = detection;
  button.className = `track ${detection.kind}`;
  button.classList.toggle("predicted", !detection.observed);
  button.classList.toggle("label-inside", y < LABEL_INSIDE_MAX_Y);
  button.classList.toggle("label-right", x > LABEL_RIGHT_MIN_X);
  button.style.setProperty("--color", detection.color);
  // Smaller boxes are on top, so that a box inside another one can be clicked.
  button.style.setProperty("--z-index", Math.round(MAX_TRACK_Z_INDEX * (1 - Math.sqrt(width * height))));
  button.setAttribute("aria-pressed", isSelected(detection));
  button.setAttribute("aria-label", detection.name ?? "An unknown object"); // without the score, which keeps changing
  const percentage = Math.round(100 * detection.score);
  button.firstChild.textContent = detection.name === null ? "?" : `${detection.name}  ${percentage}%`;
}

function setElementBox(element, [x, y, width, height]) {
  element.style.left = `${100 * x}%`;
  element.style.top = `${100 * y}%`;
  element.style.width = `${100 * width}%`;
  element.style.height = `${100 * height}%`;
}

function getNormalizedPoint({ clientX, clientY }) {
  const { left, top, width, height } = viewer.getBoundingClientRect();
  return [clamp((clientX - left) / width, 0, 1), clamp((clientY - top) / height, 0, 1)];
}

function moveBox([x, y, width, height], [dx, dy]) {
  return [clamp(x + dx, 0, 1 - width), clamp(y + dy, 0, 1 - height), width, height];
}

function resizeBox([x, y, width, height], [dx, dy]) {
  return [x, y, clamp(width + dx, MIN_BOX_SIZE, 1 - x), clamp(height + dy, MIN_BOX_SIZE, 1 - y)];
}

// A drag selects a box. A click selects the track under the pointer, or clears the selection.
viewer.onpointerdown = (downEvent) => {
  const isPrimaryButton = downEvent.button === 0;
  if (!isPrimaryButton) return;
  const [startX, startY] = getNormalizedPoint(downEvent);
  const track = downEvent.target.closest(".track")?.detection;
  let pendingSelection = track ? { track } : null;

  function updateDrag(moveEvent) {
    const [x, y] = getNormalizedPoint(moveEvent);
    const width = Math.abs(x - startX);
    const height = Math.abs(y - startY);
    if (Math.min(width, height) < MIN_BOX_SIZE) return;
    pendingSelection = { box: [Math.min(x, startX), Math.min(y, startY), width, height] };
    setSelection(pendingSelection);
  }

  function finishDrag() {
    viewer.onpointermove = null;
    viewer.onpointerup = null;
    viewer.onpointercancel = null;
    commitSelection(pendingSelection);
  }

  downEvent.preventDefault(); // the default action would take the focus from the name field
  viewer.setPointerCapture(downEvent.pointerId);
  viewer.onpointermove = updateDrag;
  viewer.onpointerup = finishDrag;
  viewer.onpointercancel = finishDrag;
};

getElement("tracks").onclick = (event) => {
  const isKeyboardClick = event.detail === 0;
  if (isKeyboardClick) commitSelection({ track: event.target.closest(".track").detection });
};

selectionBox.onkeydown = (event) => {
  if (event.key === "Enter") {
    event.preventDefault();
    commitSelection(selection);
  } else if (event.key in DIRECTION_BY_KEY) {
    event.preventDefault();
    const step = DIRECTION_BY_KEY[event.key].map((sign) => sign * KEYBOARD_STEP);
    setSelection({ box: event.shiftKey ? resizeBox(selection.box, step) : moveBox(selection.box, step) });
  }
};
