// The paginated list of the objects in the memory, and the dialog for one object.

import * as api from "./api.js";
import { cloneTemplate, formatCount, getElement, reconcileChildren, setText, showToast } from "./dom.js";
import { prepareToAddViews } from "./teaching.js";
import * as viewer from "./viewer.js";

const PAGE_SIZE = 24;
const IN_VIEW_SECONDS = 5; // an object that was seen this recently counts as in view
const MAX_PLAUSIBLE_AGE_SECONDS = 1e9; // a greater age means that the two stamps are from different clocks
const SECONDS_BY_UNIT = { day: 86400, hour: 3600, minute: 60, second: 1 };
const relativeTimeFormat = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const detailsDialog = getElement("details");

let offset = 0;
let latestRequestId = 0;
let detailsEntry = null; // the object that the dialog shows

/** Load and render the current page. A failure is displayed in place of the cards, until a later call succeeds. */
export async function refreshGallery() {
  latestRequestId += 1;
  const requestId = latestRequestId;
  const searchText = getElement("search").value;
  let page = { total: 0, entries: [] };
  let errorMessage = null;
  try {
    page = await api.listObjects({ offset, limit: PAGE_SIZE, containing: searchText });
  } catch (error) {
    errorMessage = error.message;
  }
  if (requestId !== latestRequestId) return; // a slow response must not replace a newer one
  const isPastLastPage = errorMessage === null && offset > 0 && offset >= page.total;
  if (isPastLastPage) await loadPage(Math.max(0, offset - PAGE_SIZE));
  else renderPage(page, searchText, errorMessage);
}

function loadPage(newOffset) {
  offset = newOffset;
  getElement("cards").scrollTop = 0;
  return refreshGallery();
}

function renderPage({ total, entries }, searchText, errorMessage) {
  reconcileChildren(getElement("cards"), entries, {
    getKey: (entry) => entry.id,
    createChild: () => cloneTemplate("card-template"),
    updateChild: renderCard,
  });
  const emptyMessage = searchText
    ? "No name contains that text."
    : "Nothing yet. What you teach, and what the robot discovers, appears here.";
  setText(getElement("gallery-message"), errorMessage ?? emptyMessage);
  setText(getElement("total"), total ? String(total) : "");
  setText(getElement("page-range"), `${offset + 1} to ${offset + entries.length} of ${total}`);
  getElement("gallery-message").hidden = total > 0;
  getElement("pagination").hidden = total <= PAGE_SIZE;
  getElement("export-all").disabled = total === 0 && !searchText;
  getElement("previous").disabled = offset === 0;
  getElement("next").disabled = offset + PAGE_SIZE >= total;
}

function renderCard(listItem, entry) {
  const card = listItem.firstElementChild;
  const [thumbnail, nameLabel, lastSeenLabel] = card.children;
  const thumbnailUrl = api.getThumbnailUrl(entry);
  thumbnail.onerror = () => thumbnail.removeAttribute("src"); // so that the next refresh requests it again
  if (thumbnail.getAttribute("src") !== thumbnailUrl) thumbnail.src = thumbnailUrl;
  card.className = `card ${entry.kind}`;
  card.title = entry.name;
  card.onclick = () => openDetails(entry);
  setText(nameLabel, entry.name);
  setText(lastSeenLabel, formatLastSeen(entry.last_seen));
}

/** `stamp` is in seconds on the camera's clock, which may be a bag's or a simulator's. */
function formatLastSeen(stamp) {
  if (stamp === null) return "not seen yet";
  const currentStamp = viewer.currentFrame?.stamp ?? Date.now() / 1000;
  const ageSeconds = currentStamp - stamp;
  if (Math.abs(ageSeconds) < IN_VIEW_SECONDS) return "in view";
  if (ageSeconds < 0 || ageSeconds > MAX_PLAUSIBLE_AGE_SECONDS) return "seen earlier";
  const [unit, unitSeconds] = Object.entries(SECONDS_BY_UNIT).find(([, seconds]) => ageSeconds >= seconds);
  return `seen ${relativeTimeFormat.format(-Math.floor(ageSeconds / unitSeconds), unit)}`;
}

function openDetails(entry) {
  const isTaught = entry.kind === "taught";
  const kindLabel = isTaught ? "Taught" : "Discovered";
  const summary = [kindLabel, formatCount(entry.views, "view"), formatLastSeen(entry.last_seen)];
  detailsEntry = entry;
  getElement("details-name").textContent = entry.name;
  getElement("details-thumbnail").src = api.getThumbnailUrl(entry);
  getElement("details-summary").textContent = summary.join(" · ");
  getElement("details-error").textContent = "";
  getElement("new-name").value = isTaught ? entry.name : "";
  getElement("rename").textContent = isTaught ? "Rename" : "Name it";
  detailsDialog.showModal();
  if (!isTaught) getElement("new-name").focus();
}

/** Close the dialog if the `request` promise resolves, and otherwise display its error there. */
async function reportDialogResult(request, successMessage) {
  try {
    await request;
    detailsDialog.close();
    showToast(successMessage);
    refreshGallery();
  } catch (error) {
    getElement("details-error").textContent = error.message;
  }
}

getElement("rename-form").onsubmit = (event) => {
  event.preventDefault();
  const newName = getElement("new-name").value.trim();
  reportDialogResult(api.renameObject(detailsEntry.name, newName), `“${detailsEntry.name}” is now “${newName}”.`);
};
getElement("forget").onclick = () => {
  getElement("confirm-title").textContent = `Forget “${detailsEntry.name}”?`;
  getElement("confirm").showModal();
};
getElement("confirm-forget").onclick = () => {
  reportDialogResult(api.forgetObject(detailsEntry.name), `Forgot “${detailsEntry.name}”.`);
};
getElement("export").onclick = () => {
  reportDialogResult(api.downloadExport(detailsEntry.name), `Exported “${detailsEntry.name}”.`);
};
getElement("add-views").onclick = () => {
  detailsDialog.close();
  prepareToAddViews(detailsEntry.name);
};
getElement("export-all").onclick = () => api.downloadExport().catch((error) => showToast(error.message));
getElement("search").oninput = () => loadPage(0);
getElement("previous").onclick = () => loadPage(offset - PAGE_SIZE);
getElement("next").onclick = () => loadPage(offset + PAGE_SIZE);
