// @ts-check
/// <reference lib="dom" />
// Keeps the page current, and says so when it cannot.

const PERIOD_MS = 2000;
const PATIENCE_MS = 10000;

/** @returns {Promise<Document>} */
async function fetchPage() {
  // Not `location.href`, which may have the token in it.
  const address = location.origin + location.pathname + location.search;
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(address, { signal });
  const text = await response.text();
  const page = new DOMParser().parseFromString(text, "text/html");
  if (!page.getElementById("content")) {
    throw new Error(`it answers with status ${response.status}`);
  }
  return page;
}

/** @param {Document} page */
function show(page) {
  const selection = getSelection();
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = page.getElementById(part.id);
    // A command that is being copied stays where it is.
    const isSelected = selection?.type === "Range" &&
      part.contains(selection.anchorNode);
    if (!next || isSelected || next.isEqualNode(part)) continue;
    const links = [...part.querySelectorAll("a")];
    const focused = links.find((link) => link === document.activeElement);
    part.replaceWith(next);
    [...next.querySelectorAll("a")]
      .find((link) => link.href === focused?.href)
      ?.focus({ preventScroll: true });
  }
}

/** @param {HTMLElement} notice */
async function follow(notice) {
  let heardAt = new Date();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
    if (document.hidden) continue;
    try {
      show(await fetchPage());
      heardAt = new Date();
      notice.hidden = true;
    } catch (error) {
      const cause = error instanceof Error ? error.message : error;
      notice.textContent = `Lost contact with this gateway (${cause}). ` +
        `What is shown is from ${heardAt.toLocaleTimeString()}. ` +
        "Still trying; any other gateway has the same console.";
      notice.hidden = false;
    }
  }
}

const notice = document.getElementById("contact");
if (notice) await follow(notice);
