// The Timeline view: token usage charts and the message list.
import {
  createElement,
  createLoader,
  fetchJson,
  formatCount,
  formatNumber,
  formatPercent,
  getElement,
  renderCard,
  showDialog,
  toCssPercent,
} from "./dom.js";
import { getHitElement, highlightPhrases, renderLongText, scrollToMark } from "./highlight.js";
import { fetchHits, getSearchPhrase, setSearchProvider } from "./search.js";
import { state, updateState } from "./state.js";
import { createOpenHandler, createVirtualList } from "./virtual_list.js";

const MAX_COLUMNS = 120;
const getTintStyle = (part) => ({ "--tint": `var(--${part.replaceAll(" ", "-")})` });

export const renderBadge = (row) =>
  createElement("span.badge", { style: getTintStyle(row.main_part) }, row.label);

export const renderBarSegments = (parts, totalTokens) =>
  Object.entries(parts).map(([part, tokens]) =>
    createElement("i", {
      title: `${part}: ${formatNumber(tokens)}`,
      style: { ...getTintStyle(part), "flex-basis": toCssPercent(tokens, totalTokens) },
    }),
  );

const renderMessageBlocks = (blocks, lost) =>
  blocks.map(({ part, label, text, tokens }) => {
    const hit = [getSearchPhrase()];
    const name = createElement("b", part === "tool calls" ? highlightPhrases(label, { hit }) : label);
    return createElement(
      "article.block",
      { style: getTintStyle(part) },
      createElement("header", name, createElement("span", formatCount(tokens, "token"))),
      renderLongText(part.startsWith("tool") ? "pre.code" : "pre", text, { hit, lost }),
    );
  });

function renderTokenBreakdown({ parts, tokens }) {
  const legend = Object.entries(parts).map(([part, size]) =>
    createElement(
      "li",
      { style: getTintStyle(part) },
      createElement("span", part),
      createElement("b", formatNumber(size)),
      createElement("small", formatPercent(size, tokens)),
    ),
  );
  return renderCard(
    "breakdown",
    "Token usage",
    null,
    createElement("p.figure", createElement("b", formatNumber(tokens)), "tokens, estimated"),
    createElement(".stack", renderBarSegments(parts, tokens)),
    createElement("ul.legend", legend),
  );
}

function renderColumnChart({ rows, parts }, onSelect) {
  const rowsPerColumn = Math.ceil(rows.length / MAX_COLUMNS);
  const groups = [];
  for (let first = 0; first < rows.length; first += rowsPerColumn) {
    const members = rows.slice(first, first + rowsPerColumn);
    const sumTokens = (part) => members.reduce((total, row) => total + (row.parts[part] ?? 0), 0);
    const sizes = Object.keys(parts)
      .map((part) => [part, sumTokens(part)])
      .filter(([, size]) => size);
    const largestRow = members.reduce((maximum, row) => (row.tokens > maximum.tokens ? row : maximum));
    const tokens = sizes.reduce((total, [, size]) => total + size, 0);
    groups.push({ first, last: members.at(-1).index, largestRow, tokens, parts: Object.fromEntries(sizes) });
  }
  const maxTokens = Math.max(1, ...groups.map((group) => group.tokens));
  const bars = groups.map(({ first, last, largestRow, tokens, parts }) => {
    const title = `${first === last ? `Message ${first}` : `Messages ${first}–${last}`}: ${formatCount(tokens, "token")}`;
    const bar = createElement(
      ".stack",
      { style: { height: toCssPercent(tokens, maxTokens) } },
      renderBarSegments(parts, tokens),
    );
    return createElement(".column", { title, onclick: () => onSelect(largestRow.index) }, bar);
  });
  const element = renderCard(
    "columns",
    rowsPerColumn > 1 ? `Tokens per ${rowsPerColumn} messages` : "Tokens per message",
    `peak ${formatNumber(maxTokens)}`,
    createElement(".plot", { role: "img", "aria-label": "Tokens along the conversation" }, bars),
    createElement(".axis", createElement("span", "first"), createElement("span", "latest")),
  );
  const highlightMessage = (index) =>
    bars.forEach((bar, barIndex) =>
      bar.classList.toggle("here", barIndex === Math.floor(index / rowsPerColumn)),
    );
  function highlightHits(hits) {
    const hitColumns = new Set(hits.map(({ index }) => Math.floor(index / rowsPerColumn)));
    bars.forEach((bar, index) => bar.classList.toggle("found", hitColumns.has(index)));
  }
  return { element, highlightMessage, highlightHits };
}

function renderLargestTools({ tools }) {
  const items = tools
    .slice(0, 5)
    .map((tool) =>
      createElement(
        "li",
        { style: { "--fill-percent": toCssPercent(tool.tokens, tools[0].tokens) } },
        createElement("code", tool.name),
        createElement("small", `×${formatNumber(tool.calls)}`),
        createElement("b", formatNumber(tool.tokens)),
      ),
    );
  return items.length ? renderCard("tools", "Tokens per tool", null, createElement("ul", items)) : null;
}

export function renderTimelineView(file) {
  const { rows } = file.timeline;
  const maxTokens = rows.reduce((maximum, row) => Math.max(maximum, row.tokens), 0);
  const heading = createElement("span", "Message");
  const detail = createElement(".scroll", { tabindex: 0, "aria-label": "The selected message" });
  let hits = new Map();
  const loadMessage = createLoader(
    detail,
    async (index, hit) => ({ blocks: await fetchJson(`/${file.id}/messages/${index}`), hit }),
    ({ blocks, hit }) => {
      detail.replaceChildren(...renderMessageBlocks(blocks));
      detail.scrollTop = 0;
      scrollToMark(detail, getHitElement(detail, hit));
    },
  );
  const chart = renderColumnChart(file.timeline, (index) => list.selectRow(index, { center: true }));
  const list = createVirtualList({
    label: "Messages",
    count: rows.length,
    rowHeight: 36,
    renderRow: (index) => renderMessageRow(rows[index], maxTokens, hits.get(index)),
    onSelect(index, hit) {
      updateState({ message: index });
      heading.textContent = `Message ${index}`;
      chart.highlightMessage(index);
      loadMessage(index, hit);
    },
    onOpen: createOpenHandler(detail, (index) => openMessage(`/${file.id}`, index)),
  });
  setSearchProvider(async (text) => {
    const { rows, hasMore, rowsByIndex } = await fetchHits(file, "messages", text);
    const hitGroups = rows.map(({ index, count }) => ({
      count,
      showHit: (hit) => list.selectRow(index, { center: true, hit }),
    }));
    return {
      hitGroups,
      hasMore,
      renderHits: () => ((hits = rowsByIndex), chart.highlightHits(rows), list.selectRow(state.message)),
    };
  });
  const initialIndex = state.message < 0 ? rows.findIndex((row) => row.section !== "dropped") : state.message;
  // The list has no height until it is attached to the document.
  queueMicrotask(() => list.selectRow(initialIndex, { center: true }));
  return [
    createElement(
      ".charts",
      renderTokenBreakdown(file.timeline),
      chart.element,
      renderLargestTools(file.timeline),
    ),
    createElement(
      ".split.wide",
      renderCard("messages", "Messages", file.timeline.caption, list.element),
      renderCard("detail", heading, null, detail),
    ),
  ];
}

const renderMessageRow = (row, maxTokens, hit) =>
  createElement(
    `.row.${row.section}`,
    createElement("span.index", `${row.index}`),
    renderBadge(row),
    createElement(
      "span.start",
      hit ? highlightPhrases(hit.excerpt, { hit: [getSearchPhrase()] }) : row.start,
    ),
    createElement("span.meter", createElement(".stack", renderBarSegments(row.parts, maxTokens))),
    createElement("span.tokens", formatNumber(row.tokens)),
  );

/** Open message `index` in a dialog, scrolled to its first mark. `source` and `query` form the file's URL. */
export async function openMessage(source, index, lost, query = "") {
  const blocks = await fetchJson(`${source}/messages/${index}?${query}`);
  showDialog(`Message ${index}`, ...renderMessageBlocks(blocks, lost));
  getElement("detail-body").querySelector("mark")?.scrollIntoView({ block: "nearest" });
}
