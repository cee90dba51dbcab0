// The search box. The browser's built-in search cannot find rows that the virtualized lists omit.
import { coalesceCalls, fetchJson, formatNumber, getElement, showAlert } from "./dom.js";
import { focusList } from "./virtual_list.js";

let activeProvider = null;
let searchResult = { text: "", hitGroups: [], total: 0, hasMore: false };
let currentHitIndex = -1;

/** Return the phrase whose hits are highlighted. */
export const getSearchPhrase = () => searchResult.text;

/** Fetch the rows of `file` that contain `text`. `rowType` is "messages" or "lines". */
export async function fetchHits(file, rowType, text) {
  const path = `/${file.id}/search/${rowType}?text=${encodeURIComponent(text)}`;
  const { rows, has_more: hasMore } = text ? await fetchJson(path) : { rows: [], has_more: false };
  return { rows, hasMore, rowsByIndex: new Map(rows.map((row) => [row.index, row])) };
}

function showHitCount() {
  const { text, total, hasMore } = searchResult;
  const totalLabel = `${formatNumber(total)}${hasMore ? "+" : ""}`;
  const count =
    currentHitIndex < 0 ? `${totalLabel} found` : `${formatNumber(currentHitIndex + 1)} of ${totalLabel}`;
  getElement("hit-count").textContent = text && (total ? count : "No hits");
  getElement("next-hit").disabled = getElement("previous-hit").disabled = !total;
}

function moveToHit(offset) {
  if (searchResult.total) {
    currentHitIndex =
      (Math.max(currentHitIndex, offset < 0 ? 0 : -1) + offset + searchResult.total) % searchResult.total;
    let groupIndex = 0;
    let hitIndex = currentHitIndex;
    while (hitIndex >= searchResult.hitGroups[groupIndex].count)
      hitIndex -= searchResult.hitGroups[groupIndex++].count;
    searchResult.hitGroups[groupIndex].showHit(hitIndex);
  }
  showHitCount();
}

const runSearch = coalesceCalls(
  async (shouldJump) => {
    const text = getElement("search").value.trim().toWellFormed();
    return { text, shouldJump, usedProvider: activeProvider, ...(await activeProvider?.(text)) };
  },
  ({ text, shouldJump, usedProvider, hitGroups = [], hasMore, renderHits }) => {
    if (usedProvider !== activeProvider) return;
    searchResult = { text, hitGroups, hasMore, total: hitGroups.reduce((sum, { count }) => sum + count, 0) };
    currentHitIndex = -1;
    renderHits?.();
    shouldJump ? moveToHit(1) : showHitCount();
  },
  (error) => showAlert(error.message),
);

/**
 * Connect the search box to a view, or disconnect it if `provider` is null. `provider(text)` returns
 * `{hitGroups, hasMore, renderHits}`. Each group has a hit `count` and a `showHit(hitIndex)` function.
 */
export function setSearchProvider(provider) {
  activeProvider = provider;
  searchResult = { text: "", hitGroups: [], total: 0 };
  showHitCount();
  if (provider && getElement("search").value) runSearch(false);
}

export function focusSearch() {
  getElement("search").focus();
  getElement("search").select();
}

getElement("search").oninput = () => runSearch(true);
getElement("next-hit").onclick = () => moveToHit(1);
getElement("previous-hit").onclick = () => moveToHit(-1);
getElement("search").onkeydown = (event) => {
  if (event.isComposing) return;
  if (event.key === "Enter") moveToHit(event.shiftKey ? -1 : 1);
  else if (event.key === "Escape") focusList();
  else return;
  event.preventDefault();
};
