// The Compare and Compact views: two files side by side, or one file and a preview of its compaction.
import {
  coalesceCalls,
  createElement,
  createLoader,
  fetchJson,
  formatCount,
  formatNumber,
  renderCard,
  renderInlineCode,
  renderPaginatedList,
  showAlert,
  toCssPercent,
} from "./dom.js";
import { openFilePicker } from "./file_input.js";
import { countHits, getHitElement, highlightPhrases, scrollToMark } from "./highlight.js";
import { fetchHits, getSearchPhrase, setSearchProvider } from "./search.js";
import { BUDGET_OPTIONS, KEEP_TURNS_OPTIONS, state, updateState } from "./state.js";
import { renderStatistics } from "./statistics.js";
import { openMessage, renderBadge } from "./timeline.js";
import { createVirtualList } from "./virtual_list.js";

const splitSummaryLines = ({ summary }) => summary?.split("\n") ?? [];

function renderBeforeRow(row, status, loss, hit) {
  const marks = { hit: [getSearchPhrase()], lost: hit?.lost ?? loss?.phrases };
  return createElement(
    `.row.tall.${status}.${loss || row.label === "user" ? "" : "minor"}`,
    createElement("span.index", `${row.index}`),
    renderBadge(row),
    createElement(
      "span.start",
      createElement("span", highlightPhrases(hit?.excerpt ?? loss?.excerpt ?? row.start, marks)),
    ),
    loss
      ? createElement("span.fate.lost", `${formatNumber(loss.phrases.length)} lost`)
      : createElement("span.fate", status),
  );
}

function renderBeforePane(file, result) {
  const statusByIndex = new Map(
    ["summarized", "kept"].flatMap((status) => result[status].map((index) => [index, status])),
  );
  const allRows = file.timeline.rows;
  const rowsWithLosses = allRows.filter((row) => result.losses[row.index]);
  let rows = allRows;
  let list = null;
  let hits = new Map();
  let currentHit = null;

  function renderMessageRow(row) {
    const { index } = row;
    const hit = currentHit?.index === index ? currentHit : hits.get(index);
    return renderBeforeRow(row, statusByIndex.get(index) ?? "dropped", result.losses[index], hit);
  }
  function rebuildList() {
    const previousElement = list?.element;
    const listedRows = (rows = state.losses && rowsWithLosses.length ? rowsWithLosses : allRows);
    list = createVirtualList({
      label: "Messages before",
      count: rows.length,
      rowHeight: 54,
      renderRow: (rowIndex) => renderMessageRow(listedRows[rowIndex]),
      onOpen: (rowIndex) =>
        openMessage(`/${file.id}`, rows[rowIndex].index, result.losses[rows[rowIndex].index]?.phrases),
    });
    previousElement?.replaceWith(list.element);
  }
  function setLossFilter(isEnabled) {
    checkbox.checked = isEnabled;
    updateState({ losses: Number(isEnabled) });
    rebuildList();
  }
  /** Select message `index`, and show occurrence `hitIndex` of `text` in its row. */
  const goToPhrase = coalesceCalls(
    async (index, text, hitIndex, lost) => {
      const query = new URLSearchParams({ text, hit_index: hitIndex });
      return { index, lost, excerpt: await fetchJson(`/${file.id}/messages/${index}/excerpt?${query}`) };
    },
    (hit) => {
      if (!list.element.isConnected) return;
      currentHit = hit;
      if (!rows.includes(allRows[hit.index])) setLossFilter(false);
      list.selectRow(rows.indexOf(allRows[hit.index]), { center: true });
      if (hit.lost) list.element.scrollIntoView({ block: "nearest" });
    },
    (error) => showAlert(error.message),
  );
  const scrollToItem = (item) =>
    goToPhrase(result.item_indexes[item], item, 0, result.reworded.includes(item) ? [] : [item]);

  const handleChange = () => setLossFilter(checkbox.checked);
  const checkbox = createElement("input", {
    type: "checkbox",
    checked: state.losses ? "" : null,
    onchange: handleChange,
  });
  const counts = `${formatNumber(result.summarized.length)} summarized, ${formatNumber(result.kept.length)} kept`;
  rebuildList();
  const aside = [
    createElement("span", counts),
    rowsWithLosses.length > 0 && createElement("label", checkbox, "Only losses"),
  ];
  function highlightHits(hitsByIndex) {
    hits = hitsByIndex;
    currentHit = null;
    list.renderRows();
  }
  return {
    element: renderCard("before", "Before", aside, list.element),
    goToPhrase,
    scrollToItem,
    highlightHits,
  };
}

function renderSummaryLine(line, { invented, reversed }) {
  const filterInLine = (items) => items.filter((item) => line.includes(item));
  const reversals = reversed.filter(({ summary }) => line.includes(summary));
  const nodes = highlightPhrases(line, {
    hit: [getSearchPhrase()],
    reversed: reversals.map(({ summary }) => summary),
    invented: filterInLine(Object.values(invented).flat()),
  });
  const [, speakerPrefix = "", remainder] =
    /^((?:User|Assistant|Asked|Answered)(?: \([a-z, ]+\))?:)?(.*)$/s.exec(nodes[0]);
  return createElement(
    /^#{1,4} /.test(line) ? "p.heading" : "p",
    speakerPrefix &&
      createElement(/^(User|Asked)/.test(speakerPrefix) ? "b.by-user" : "b.by-assistant", speakerPrefix),
    remainder,
    nodes.slice(1),
    reversals.map(({ statement }) => createElement("span.original", `Reversed. The user said: ${statement}`)),
  );
}

function renderAfterPane(result, source, query) {
  const added = new Set(result.added);
  function renderTailRow(row) {
    const status = added.has(row.index) ? "added" : "kept";
    return createElement(
      `button.row.${status}`,
      { onclick: () => openMessage(source, row.index, [], query) },
      createElement("span.index", `${row.index}`),
      renderBadge(row),
      createElement("span.start", row.start),
      createElement("span.fate", status),
    );
  }
  const summary = createElement(".summary-text", { hidden: result.summary ? null : "" });
  const renderSummary = () =>
    summary.replaceChildren(...splitSummaryLines(result).map((line) => renderSummaryLine(line, result)));
  function scrollToItem(item) {
    // A record may abbreviate a path, in which case only the file name matches.
    const findLine = (text) => [...summary.children].find((line) => line.textContent.includes(text));
    const mark = [...summary.querySelectorAll("mark")].find(({ textContent }) => textContent === item);
    scrollToMark(summary, mark ?? findLine(item) ?? findLine(item.split("/").at(-1)));
  }
  renderSummary();
  const element = renderCard(
    "after",
    "After",
    `${result.summary ? "a summary" : "no summary"}, ${formatNumber(result.kept.length)} kept, ${formatNumber(added.size)} added`,
    createElement(
      ".scroll",
      { tabindex: 0, "aria-label": "The summary and the messages after it" },
      summary,
      renderPaginatedList(result.tail, renderTailRow),
    ),
  );
  return { element, summary, renderSummary, scrollToItem };
}

/** Render the comparison `result`. `source` and `query` form the URL of the later side's messages. */
function renderComparison(file, result, source, query) {
  const before = renderBeforePane(file, result);
  const after = renderAfterPane(result, source, query);
  async function findHits(text) {
    const { rows, hasMore, rowsByIndex } = await fetchHits(file, "messages", text);
    const count = splitSummaryLines(result).reduce((sum, line) => sum + countHits(line, text), 0);
    const summaryHits = {
      count,
      showHit: (hitIndex) => scrollToMark(after.summary, getHitElement(after.summary, hitIndex)),
    };
    const hitGroups = rows.map(({ index, count }) => ({
      count,
      showHit: (hitIndex) => before.goToPhrase(index, text, hitIndex),
    }));
    return {
      hitGroups: [...hitGroups, summaryHits],
      hasMore,
      renderHits: () => (before.highlightHits(rowsByIndex), after.renderSummary()),
    };
  }
  const remarks = result.remarks?.length
    ? [createElement("p.note", renderInlineCode(result.remarks.join("\n")))]
    : [];
  return {
    findHits,
    parts: [
      createElement(".figures", renderStatistics(file, result, before.scrollToItem, after.scrollToItem)),
      ...result.notes.map((note) => createElement("p.hint", note)),
      ...remarks,
      createElement(".split", before.element, after.element),
    ],
  };
}

/** Return an element, and a function that reloads it with the result of `fetchComparison`. */
function createComparisonArea(file, fetchComparison) {
  const element = createElement(".comparison");
  const loadComparison = createLoader(element, fetchComparison, ({ result, source, query }) => {
    const getPanes = () => [...element.querySelectorAll(".list, .scroll")];
    const scrollOffsets = getPanes().map((pane) => pane.scrollTop);
    const { parts, findHits } = renderComparison(file, result, source, query);
    element.replaceChildren(...parts);
    getPanes().forEach((pane, index) => (pane.scrollTop = scrollOffsets[index] ?? 0));
    setSearchProvider(findHits);
  });
  const reloadComparison = () => (setSearchProvider(null), loadComparison());
  reloadComparison();
  return { element, reloadComparison };
}

export function renderCompareView() {
  const [before, after] = state.files;
  if (!after) {
    return [
      createElement(
        ".card.empty",
        createElement("h2", "Compare two files"),
        createElement(
          "p",
          "Add the same conversation after its compaction, or the response that contains the block.",
        ),
        createElement("button.primary", { onclick: openFilePicker }, "Choose the second file"),
      ),
    ];
  }
  const fetchComparison = async () => ({
    result: await fetchJson(`/${before.id}/compare/${after.id}`),
    source: `/${after.id}`,
  });
  return [createComparisonArea(before, fetchComparison).element];
}

function renderSlider(label, key, values, noun, onChange) {
  const output = createElement("b");
  const input = createElement("input", {
    type: "range",
    min: 0,
    max: values.length - 1,
    value: values.indexOf(state[key]),
    "aria-label": label,
  });
  function renderSliderValue() {
    output.textContent = input.ariaValueText = formatCount(state[key], noun);
    input.style.setProperty("--fill-percent", toCssPercent(input.value, values.length - 1));
  }
  input.addEventListener("input", () => {
    updateState({ [key]: values[input.value] });
    showAlert("");
    renderSliderValue();
    onChange();
  });
  renderSliderValue();
  return createElement("label.slider", createElement("span", label), output, input);
}

export function renderCompactView(file) {
  const { element, reloadComparison } = createComparisonArea(file, async () => {
    const source = `/${file.id}/preview`;
    const query = `budget=${state.budget}&keep=${state.keep}`;
    return { result: await fetchJson(`${source}?${query}`), source, query };
  });
  const controls = createElement(
    ".card.controls",
    renderSlider("Summary budget", "budget", BUDGET_OPTIONS, "token", reloadComparison),
    renderSlider("Keep", "keep", KEEP_TURNS_OPTIONS, "turn", reloadComparison),
  );
  return [controls, element];
}
