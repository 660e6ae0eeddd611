// Keeps the page current by replacing its [data-live] regions. Without JavaScript, everything else works.
"use strict";

const REFRESH_INTERVAL_MS = 5000;
const REQUEST_TIMEOUT_MS = 8000;
const SEARCH_DELAY_MS = 200;
const FOCUSABLE = "a, button, input:not([type=hidden]), select";

const banner = document.getElementById("connection-lost");
let refreshedAt = Date.now();
let latestRequest = 0;
let timer;

function isInUse(region) {
  const hasInput = [...region.querySelectorAll("input")].some((input) => input.value !== input.defaultValue);
  const isEditing = region.contains(document.activeElement) && document.activeElement.matches("input, select");
  const selection = getSelection();
  return hasInput || isEditing || (region.querySelector("select")?.selectedIndex > 0)
    || (!selection.isCollapsed && region.id === "details" && region.contains(selection.anchorNode));
}

// Identifies a link or button across refreshes, so that focus never moves to another incident's button.
function getFocusKey(element) {
  return `${element.form?.id} ${element.getAttribute("href")} ${element.tagName}`;
}

function replaceRegions(freshDocument) {
  document.title = freshDocument.title;
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = freshDocument.getElementById(region.id);
    if (!fresh || fresh.innerHTML === region.innerHTML || isInUse(region)) continue;
    const focusKey = region.contains(document.activeElement) && getFocusKey(document.activeElement);
    region.replaceChildren(...fresh.childNodes);
    if (focusKey) {
      [...region.querySelectorAll(FOCUSABLE)].find((element) => getFocusKey(element) === focusKey)
        ?.focus({ preventScroll: true });
    }
  }
}

function showConnectionState(isLost) {
  const seconds = Math.round((Date.now() - refreshedAt) / 1000);
  banner.querySelector("span").textContent = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  banner.hidden = !isLost;
  document.body.classList.toggle("outdated", isLost);
  if (isLost) document.title = "Out of date · Pulse";
}

async function refreshPage() {
  clearTimeout(timer);
  const request = ++latestRequest;
  try {
    const options = { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
    const response = await fetch(location.origin + location.pathname + location.search, options);
    const html = await response.text();
    if (request !== latestRequest) return;
    if (response.redirected) return location.assign(response.url); // the session has ended
    if (!response.ok) throw new Error(`status ${response.status}`);
    replaceRegions(new DOMParser().parseFromString(html, "text/html"));
    refreshedAt = Date.now();
    showConnectionState(false);
  } catch {
    if (request !== latestRequest) return;
    showConnectionState(true);
  }
  timer = setTimeout(refreshPage, REFRESH_INTERVAL_MS * (document.hidden ? 6 : 1));
}

document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
document.querySelector("input[type=search]")?.addEventListener("input", (event) => {
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(event.target.form))}`);
  clearTimeout(timer);
  timer = setTimeout(refreshPage, SEARCH_DELAY_MS);
});
timer = setTimeout(refreshPage, REFRESH_INTERVAL_MS);
