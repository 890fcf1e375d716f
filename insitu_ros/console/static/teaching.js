// The teaching panel: the hint for the current selection, the countdown, the result, and corrections.

import * as api from "./api.js";
import { formatCount, getElement, setText, showToast } from "./dom.js";
import * as viewer from "./viewer.js";

const nameInput = getElement("name");
let abortController = null; // of the demonstration in progress

/** Dispatches "teachend" after every demonstration, which may have changed the memory. */
export const events = new EventTarget();

export function prepareToAddViews(name) {
  nameInput.value = name;
  scrollTo(0, 0);
  getElement("start").focus({ preventScroll: true });
  showToast(`Show “${name}” from a new side, and press Teach.`);
}

function formatHint({ box, track }) {
  if (track?.name) return `The robot recognizes this as “${track.name}”. Teach it a name, or say that it is wrong.`;
  if (track) return "You selected an object that the robot does not know. Give it a name.";
  if (!box) return "Drag a box around it, select it in the image, or just hold it up and turn it for three seconds.";
  const hint = "The object in the box will be tracked for three seconds.";
  const isBoxFocused = document.activeElement === getElement("selection-box");
  return isBoxFocused ? `${hint} Arrow keys move it, and resize it with Shift.` : hint;
}

function renderSelectionControls() {
  const trackName = viewer.selection?.track?.name;
  setText(getElement("hint"), formatHint(viewer.selection ?? {}));
  setText(getElement("correct"), `That is not “${trackName}”`);
  getElement("correct").hidden = !trackName;
  getElement("add-box").hidden = Boolean(viewer.selection);
  getElement("clear").hidden = !viewer.selection;
}

function renderTeachingState(isTeaching) {
  getElement("viewer").classList.toggle("teaching", isTeaching);
  getElement("countdown").hidden = !isTeaching;
  getElement("cancel").hidden = !isTeaching;
  getElement("start").hidden = isTeaching;
  getElement("selection-controls").inert = isTeaching;
  nameInput.readOnly = isTeaching;
  if (isTeaching) getElement("result").hidden = true;
}

function createProgressRenderer(name) {
  let totalSeconds = 0;
  return ({ seconds_left: remainingSeconds, views: viewCount }) => {
    totalSeconds = Math.max(totalSeconds, remainingSeconds);
    const isCapturing = remainingSeconds > 0;
    const secondsLabel = getElement("seconds");
    secondsLabel.textContent = isCapturing ? Math.ceil(remainingSeconds) : "…";
    secondsLabel.style.setProperty("--elapsed-fraction", totalSeconds ? 1 - remainingSeconds / totalSeconds : 0);
    const text = isCapturing ? `Watching “${name}”: ${formatCount(viewCount, "view")} so far` : `Learning “${name}”`;
    setText(getElement("progress"), text);
  };
}

/** `severity` is the CSS class "success", "warning" or "error". */
function showResult(message, severity, viewUrls = []) {
  const images = viewUrls.map((src) => Object.assign(new Image(), { src, alt: "A stored view" }));
  getElement("result").hidden = false;
  getElement("result").className = severity;
  getElement("result-message").textContent = message;
  getElement("views").replaceChildren(...images);
}

async function runDemonstration(name) {
  const { currentFrame, selection } = viewer;
  const request = { name, camera: currentFrame.camera, track_id: selection?.track?.track_id };
  if (selection?.box) request.roi = viewer.denormalizeBox(selection.box);
  const renderProgress = createProgressRenderer(name);
  abortController = new AbortController();
  renderTeachingState(true);
  renderProgress({ seconds_left: 0 });
  nameInput.blur(); // a phone's on-screen keyboard would cover the image
  try {
    const lesson = await api.teachObject(request, renderProgress, abortController.signal);
    showResult(lesson.message, lesson.looks_like ? "warning" : "success", lesson.views);
    nameInput.value = "";
    viewer.setSelection(null);
  } catch (error) {
    if (abortController.signal.aborted) showToast("Canceled.");
    else showResult(error.message, "error");
  }
  abortController = null;
  renderTeachingState(false);
  events.dispatchEvent(new Event("teachend"));
}

getElement("teach-form").onsubmit = (event) => {
  event.preventDefault();
  if (abortController) return;
  if (viewer.currentFrame) runDemonstration(nameInput.value.trim());
  else showResult("There is no camera image to learn from.", "error");
};

getElement("correct").onclick = async () => {
  const { name, track_id: trackId } = viewer.selection.track;
  try {
    await api.correctTrack(name, trackId);
    showResult(`Noted: that is not “${name}”.`, "success");
    viewer.setSelection(null);
  } catch (error) {
    showResult(error.message, "error");
  }
};

getElement("add-box").onclick = viewer.selectDefaultBox;
getElement("clear").onclick = () => viewer.setSelection(null);
getElement("cancel").onclick = () => abortController?.abort();
document.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape" || document.querySelector("dialog[open]")) return;
  if (abortController) abortController.abort();
  else viewer.setSelection(null);
});

viewer.events.addEventListener("selectionchange", renderSelectionControls);
viewer.events.addEventListener("selectioncommit", () => {
  // A named track may be selected for a correction, whose button an on-screen keyboard would cover.
  const isNamedTrackOnTouchScreen = viewer.selection.track?.name && matchMedia("(pointer: coarse)").matches;
  if (!isNamedTrackOnTouchScreen) nameInput.focus({ preventScroll: true });
});
renderSelectionControls();
