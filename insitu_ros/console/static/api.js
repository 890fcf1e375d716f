// The client of the console's HTTP API. Every failure is an Error whose message can be displayed.

const OFFLINE_MESSAGE = "The console does not respond. Is “insitu console” still running?";
const LIST_TIMEOUT_MS = 10_000; // bounds the time for which an unanswered request delays the gallery's next refresh
const RECONNECT_DELAY_MS = 1000;
const DOWNLOAD_URL_LIFETIME_MS = 60_000; // the browser reads a blob URL some time after the click

async function sendRequest(path, options) {
  let response;
  try {
    response = await fetch(`api/${path}`, options);
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error(OFFLINE_MESSAGE);
  }
  if (!response.ok) throw new Error(await response.text());
  return response;
}

function postJson(path, body, signal) {
  return sendRequest(path, { method: "POST", body: JSON.stringify(body), signal });
}

export const renameObject = (oldName, newName) => postJson("rename", { name: oldName, to: newName });
export const forgetObject = (name) => postJson("forget", { name });
export const correctTrack = (name, trackId) => postJson("correct", { name, track_id: trackId });

/** Resolve to {total, entries} for a query {offset, limit, containing}. */
export async function listObjects(query) {
  const signal = AbortSignal.timeout(LIST_TIMEOUT_MS);
  try {
    const response = await sendRequest(`objects?${new URLSearchParams(query)}`, { signal });
    return await response.json();
  } catch (error) {
    if (!signal.aborted) throw error;
    throw new Error(`Timed out after ${LIST_TIMEOUT_MS / 1000} s waiting for the list of objects.`);
  }
}

/** The server ignores `id` and `views`. They change the URL, and so reload the image, when the object changes. */
export function getThumbnailUrl({ name, id, views }) {
  return `api/thumbnail?${new URLSearchParams({ name, id, views })}`;
}

/** Download the export of one object, or of all objects if `name` is omitted. */
export async function downloadExport(name) {
  const response = await sendRequest(`export?${new URLSearchParams(name ? { name } : {})}`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = `${name ?? "objects"}.insitu`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_URL_LIFETIME_MS);
}

/** Run a demonstration and resolve to its lesson. Aborting `signal` cancels it. */
export async function teachObject(request, onProgress, signal) {
  const response = await postJson("teach", request, signal);
  for await (const update of readJsonLines(response)) {
    if (update.error) throw new Error(update.error);
    if (update.lesson) return update.lesson;
    onProgress(update);
  }
  throw new Error(OFFLINE_MESSAGE);
}

async function* readJsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}

/**
 * Call the async `onUpdate({frame, warnings, rate, cameras})` for each frame of the camera that `getCamera()` names.
 * A hidden page disconnects, so that the nodes stop encoding previews for it.
 */
export function subscribeToPreview(getCamera, onUpdate) {
  let socket = null;

  function requestFrame() {
    if (socket?.readyState === WebSocket.OPEN) socket.send(getCamera());
  }

  function openSocket() {
    if (document.hidden || socket) return;
    socket = new WebSocket(new URL("api/live", location.href.replace(/^http/, "ws")));
    socket.onopen = requestFrame;
    socket.onmessage = ({ data }) => onUpdate(JSON.parse(data)).finally(requestFrame);
    socket.onclose = () => {
      socket = null;
      if (!document.hidden) onUpdate({ frame: null, warnings: [OFFLINE_MESSAGE], rate: null, cameras: [] });
      setTimeout(openSocket, RECONNECT_DELAY_MS);
    };
  }

  document.addEventListener("visibilitychange", () => {
    if (document.hidden) socket?.close();
    else openSocket();
  });
  openSocket();
}
