// The entry point: connects the modules, updates the header and the warnings, and polls the gallery.

import * as api from "./api.js";
import { formatCount, getElement, reconcileChildren, setText } from "./dom.js";
import * as gallery from "./gallery.js";
import * as teaching from "./teaching.js";
import * as viewer from "./viewer.js";

const GALLERY_POLL_INTERVAL_MS = 2000; // other clients and discovery change the memory without notifying the page
const cameraSelect = getElement("cameras");

function formatRate(frame, rateHz) {
  if (!frame) return "No image";
  const roundedRate = Math.round(rateHz);
  return roundedRate ? `${formatCount(roundedRate, "frame")} a second` : "Live";
}

async function renderUpdate({ frame, warnings, rate, cameras }) {
  let warningText = warnings.join("\n");
  if (!warningText && !frame) warningText = "Waiting for the camera…";
  setText(getElement("warnings"), warningText);
  getElement("warnings").hidden = !warningText;
  setText(getElement("rate"), formatRate(frame, rate));
  getElement("rate").classList.toggle("live", Boolean(frame));
  reconcileChildren(cameraSelect, cameras, { getKey: (name) => name, createChild: (name) => new Option(name, name) });
  cameraSelect.hidden = cameras.length < 2;
  await viewer.renderFrame(frame);
}

/** Each poll waits for the previous one, so requests do not accumulate on a slow server. */
async function pollGallery() {
  try {
    if (!document.hidden) await gallery.refreshGallery();
  } finally {
    setTimeout(pollGallery, GALLERY_POLL_INTERVAL_MS);
  }
}

cameraSelect.onchange = () => viewer.setSelection(null);
teaching.events.addEventListener("teachend", gallery.refreshGallery);
api.subscribeToPreview(() => cameraSelect.value, renderUpdate);
pollGallery();
