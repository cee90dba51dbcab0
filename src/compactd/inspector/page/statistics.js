// Comparison statistics: saved tokens, and tiles that navigate to lost or invented items.
import {
  createElement,
  formatCount,
  formatNumber,
  formatPercent,
  getElement,
  renderCard,
  renderPaginatedList,
  showDialog,
  toCssPercent,
} from "./dom.js";
import { renderBarSegments } from "./timeline.js";

function renderTokenSavings(before, { tokens, after_parts: parts }) {
  const maxTokens = Math.max(tokens.before, tokens.after);
  const renderBar = (name, parts, size) => [
    createElement("span", name),
    createElement(
      "",
      createElement(
        ".stack",
        { style: { width: toCssPercent(size, maxTokens) } },
        renderBarSegments(parts, size),
      ),
    ),
    createElement("b", formatNumber(size)),
  ];
  const change = createElement("b", formatPercent(Math.abs(tokens.saved), tokens.before));
  return renderCard(
    "savings",
    "Tokens",
    null,
    createElement(
      "p.figure",
      change,
      `${tokens.saved < 0 ? "more" : "saved"}, ${formatCount(Math.abs(tokens.saved), "token")}`,
    ),
    createElement(
      ".pair",
      renderBar("Before", before.timeline.parts, tokens.before),
      renderBar("After", parts, tokens.after),
    ),
  );
}

/** Render a link that opens a dialog of `items`. Clicking an item calls `goToItem`. */
function renderListLink(label, title, items, goToItem) {
  const renderItem = (item) =>
    createElement(
      "button.item",
      { onclick: () => (getElement("detail-dialog").close(), goToItem(item)) },
      item,
    );
  const openDialog = () => showDialog(title, ...renderPaginatedList(items, renderItem));
  return items.length > 0 && createElement("button.link", { onclick: openDialog }, label);
}

/** Render a count tile. Each click calls `goToItem` with the next of `items`. */
function renderTile(kind, noun, items, goToItem) {
  const count = items.length;
  let itemIndex = -1;
  const countLabel = createElement("b", formatNumber(count));
  const positionLabel = createElement("small");
  function goToNextItem() {
    itemIndex = (itemIndex + 1) % count;
    positionLabel.textContent = `${formatNumber(itemIndex + 1)} of ${formatNumber(count)}`;
    goToItem(items[itemIndex]);
  }
  const attributes = {
    onclick: goToNextItem,
    disabled: count ? null : "",
    title: count ? "Go to the next one" : null,
  };
  const label = count === 1 || noun === "reversed" ? noun : `${noun}s`;
  return createElement(
    `button.${kind}`,
    { ...attributes, onblur: () => (positionLabel.textContent = "") },
    countLabel,
    label,
    positionLabel,
  );
}

function renderTileGroup(kind, title, groups, goToItem, ...links) {
  const tiles = Object.entries(groups).map(([noun, items]) =>
    renderTile(noun === "reversed" ? noun : kind, noun, items, goToItem),
  );
  const list = renderListLink("List", title, [...new Set(Object.values(groups).flat())], goToItem);
  return renderCard("tally", title, [...links, list], createElement(".cells", tiles));
}

const groupByNoun = ({ statements, files, ids }) => ({ statement: statements, file: files, id: ids });

/** Render the statistics of `result`. `showInOriginal(item)` and `showInSummary(item)` scroll to an item. */
export function renderStatistics(before, result, showInOriginal, showInSummary) {
  const { lost, invented, reworded } = result;
  const reversed = result.reversed.map(({ summary }) => summary);
  const rewordings = renderListLink(
    `${formatNumber(reworded.length)} reworded`,
    "In the summary, but not word for word",
    reworded,
    showInOriginal,
  );
  return [
    renderTokenSavings(before, result),
    renderTileGroup("lost", "Lost", groupByNoun(lost), showInOriginal, rewordings),
    renderTileGroup("invented", "Invented", { ...groupByNoun(invented), reversed }, showInSummary),
  ];
}
