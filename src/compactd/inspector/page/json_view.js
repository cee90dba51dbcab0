// The JSON view: formatted JSON fetched in pages, with each finding marked on its line.
import {
  createElement,
  createLoader,
  fetchJson,
  formatCount,
  renderCard,
  renderInlineCode,
  renderPaginatedList,
  showAlert,
  showDialog,
} from "./dom.js";
import { countHits, getHitElement, highlightPhrases, renderLongText, scrollToMark } from "./highlight.js";
import { fetchHits, getSearchPhrase, setSearchProvider } from "./search.js";
import { state, updateState } from "./state.js";
import { createOpenHandler, createVirtualList } from "./virtual_list.js";

const PAGE_SIZE = 200;

function renderLine(line, index, hasHit) {
  if (!line) return createElement(".line", createElement("span.index", `${index + 1}`));
  const marks = { hit: [hasHit && getSearchPhrase()] };
  const text = createElement(
    "span.text",
    { style: { "--depth": line.depth } },
    line.key && [createElement("span.key", highlightPhrases(line.key, marks)), ": "],
    createElement(`span.${line.kind}`, highlightPhrases(line.text, marks)),
    line.comma && ",",
  );
  const remark =
    line.remarks &&
    createElement(
      "span.remark",
      line.severity === "unsure" && "Not checked: ",
      renderInlineCode(line.remarks.join(" ")),
    );
  return createElement(
    `.line.${line.severity ?? ""}.${hasHit ? "found" : ""}`,
    createElement("span.index", `${index + 1}`),
    text,
    remark,
  );
}

function renderSummarizedInput(file) {
  function handleInput({ target }) {
    updateState({ summarized: target.validity.valid ? Number(target.value) : 0 });
    showAlert("");
  }
  const messageCount = file.timeline.rows.length;
  const input = createElement("input", {
    type: "number",
    min: 0,
    max: messageCount,
    value: state.summarized,
    oninput: handleInput,
  });
  return createElement("label.dropping", "Drop the first", input, "messages, which the block summarizes");
}

function renderFinding(finding, severity, onSelect) {
  const outcome = finding.repaired
    ? "The Fixed download does this."
    : "The Fixed download leaves this to you.";
  return createElement(
    `button.finding.${severity}`,
    { type: "button", onclick: () => onSelect(finding.line) },
    createElement("code.path", finding.path),
    finding.code && createElement("code.tag", finding.code),
    createElement("span", renderInlineCode(finding.message)),
    finding.fix &&
      createElement(
        "span.fix",
        renderInlineCode(finding.fix),
        severity === "bad" && [" ", createElement("b", outcome)],
      ),
  );
}

function renderFindings(file, onSelect) {
  const { problems, not_checked: unchecked } = file;
  const canDrop = problems.some(({ rule, repaired }) => repaired && rule === "compaction_block_misplaced");
  const verdict = createElement(
    ".verdict",
    createElement("i", "✓"),
    createElement("b", "No problems found"),
    "All checks that could run passed.",
  );
  return renderCard(
    "findings",
    problems.length ? formatCount(problems.length, "problem") : "Check",
    null,
    createElement(
      ".scroll",
      canDrop && renderSummarizedInput(file),
      problems.length
        ? renderPaginatedList(problems, (problem) => renderFinding(problem, "bad", onSelect))
        : verdict,
      unchecked.length > 0 && createElement("h3", "Not checked"),
      renderPaginatedList(unchecked, (item) => renderFinding(item, "unsure", onSelect)),
    ),
  );
}

export function renderJsonView(file) {
  const pages = new Map();
  function getLine(index) {
    const page = Math.floor(index / PAGE_SIZE);
    if (!pages.has(page)) {
      pages.set(page, []);
      fetchJson(`/${file.id}/lines?start=${page * PAGE_SIZE}&count=${PAGE_SIZE}`).then((lines) => {
        pages.set(page, lines);
        list.renderRows();
      });
    }
    return pages.get(page)[index % PAGE_SIZE];
  }

  const fetchLine = (index) => fetchJson(`/${file.id}/lines/${index}`);
  const formatPath = (line) => line.path || "The whole file";
  const renderValue = (line) =>
    createElement(
      "",
      line.item && [
        createElement("b", "Decoded item"),
        renderLongText("pre.code", line.item),
        createElement("b", "Encoded value"),
      ],
      renderLongText("pre.code", line.value, { hit: [getSearchPhrase()] }),
    );
  const path = createElement("code", "Value");
  const value = createElement(
    ".scroll",
    { tabindex: 0 },
    "Select a line to see its path and its complete value.",
  );
  let hits = new Map();
  const loadLine = createLoader(
    value,
    async (index, hit) => ((path.textContent = "Value"), { line: await fetchLine(index), hit }),
    ({ line, hit }) => {
      path.textContent = formatPath(line);
      value.replaceChildren(renderValue(line));
      value.scrollTop = 0;
      // Hits in the key precede hits in the value.
      scrollToMark(value, getHitElement(value, hit - countHits(line.key ?? "", getSearchPhrase())));
    },
  );
  const list = createVirtualList({
    label: "Formatted JSON",
    count: file.lines,
    rowHeight: 22,
    renderRow: (index) => renderLine(getLine(index), index, hits.has(index)),
    onSelect: (index, hit) => (updateState({ line: index }), loadLine(index, hit)),
    onOpen: createOpenHandler(value, (index) =>
      fetchLine(index).then((line) => showDialog(formatPath(line), renderValue(line))),
    ),
  });
  function goToLine(line) {
    list.selectRow(line, { center: true });
    list.element.scrollIntoView({ block: "nearest" });
  }
  setSearchProvider(async (text) => {
    const { rows, hasMore, rowsByIndex } = await fetchHits(file, "lines", text);
    const hitGroups = rows.map(({ index, count }) => ({
      count,
      showHit: (hit) => list.selectRow(index, { center: true, hit }),
    }));
    const renderHits = () => (
      (hits = rowsByIndex),
      state.line < 0 ? list.renderRows() : list.selectRow(state.line)
    );
    return { hitGroups, hasMore, renderHits };
  });
  const initialIndex = state.line < 0 ? file.problems[0]?.line : state.line;
  if (initialIndex !== undefined) queueMicrotask(() => list.selectRow(initialIndex, { center: true }));
  return [
    createElement(
      ".split.wide",
      renderCard(
        "json",
        file.translated ? `The request read from this ${file.kind}` : file.name,
        formatCount(file.lines, "line"),
        list.element,
      ),
      createElement(".side", renderFindings(file, goToLine), renderCard("value", path, null, value)),
    ),
  ];
}
