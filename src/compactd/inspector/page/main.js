// Page entry point: open files, tabs, keyboard shortcuts and downloads.
import { renderCompactView, renderCompareView } from "./compare.js";
import {
  createElement,
  fetchJson,
  formatCount,
  formatNumber,
  getElement,
  runWithBusyState,
  showAlert,
} from "./dom.js";
import { registerFileListeners } from "./file_input.js";
import { renderJsonView } from "./json_view.js";
import { focusSearch, setSearchProvider } from "./search.js";
import { FILE_STATE_DEFAULTS, parseUrlState, state, updateState } from "./state.js";
import { renderTimelineView } from "./timeline.js";
import { focusList } from "./virtual_list.js";

const VIEWS = {
  timeline: renderTimelineView,
  json: renderJsonView,
  compact: renderCompactView,
  compare: renderCompareView,
};
const SIDES = ["before", "after"];

/** Apply `changes` to the state and render the page again, clearing alerts, dialogs and search hits. */
function updatePage(changes) {
  const focusedId = document.activeElement?.id;
  const previousFile = state.files[state.current];
  const { files, current, view } = { ...state, ...changes };
  const file = files[current];
  updateState({ ...(file !== previousFile && FILE_STATE_DEFAULTS), ...changes });
  showAlert("");
  setSearchProvider(null);
  getElement("detail-dialog").close();
  document.title = file ? `${file.name} · compactd` : "compactd inspector";
  getElement("welcome").hidden = Boolean(file);
  getElement("workspace").hidden = !file;
  getElement("files").replaceChildren(...renderFileChips());
  getElement("view").replaceChildren();
  getElement(focusedId)?.focus();
  if (!file) return;
  for (const name of Object.keys(VIEWS)) {
    Object.assign(getElement(`tab-${name}`), {
      ariaSelected: name === view,
      tabIndex: name === view ? 0 : -1,
    });
  }
  Object.assign(getElement("problem-count"), {
    hidden: !file.problems.length,
    textContent: formatNumber(file.problems.length),
  });
  getElement("download-label").textContent = files.length > 1 ? `Download “${SIDES[current]}”` : "Download";
  getElement("view").setAttribute("aria-labelledby", `tab-${view}`);
  getElement("view").replaceChildren(
    ...file.notes.map((note) => createElement("p.note", note)),
    ...VIEWS[view](file),
  );
}

function renderFileChips() {
  const { files, current } = state;
  const chips = files.map((file, index) => {
    const closeFile = () => updatePage({ files: files.toSpliced(index, 1), current: 0 });
    return createElement(
      ".chip",
      createElement(
        "button",
        {
          id: `file-${index}`,
          "aria-pressed": index === current,
          onclick: () => updatePage({ current: index }),
        },
        createElement(`i.${file.problems.length ? "bad" : "good"}`, {
          title: file.problems.length ? "Has problems" : "No problems",
        }),
        createElement("b", file.name),
        createElement("small", files.length > 1 ? SIDES[index] : file.kind),
      ),
      createElement("button.icon", { "aria-label": `Close ${file.name}`, onclick: closeFile }, "×"),
    );
  });
  const swapFiles = () => updatePage({ files: files.toReversed(), current: 1 - current });
  const swapButton = createElement(
    "button.icon",
    { id: "swap", "aria-label": "Swap before and after", title: "Swap", onclick: swapFiles },
    "⇄",
  );
  return files.length > 1 ? [chips[0], swapButton, chips[1]] : chips;
}

const getInitialView = (files) =>
  files.length > 1 ? "compare" : files[0]?.problems.length ? "json" : "timeline";

function showFiles(files) {
  getElement("search").value = "";
  updatePage({ files, current: files.length - 1, view: getInitialView(files) });
}

const downloadFile = (version) =>
  runWithBusyState(async () => {
    const { files, current, budget, keep, summarized } = state;
    const query = new URLSearchParams({ budget, keep, summarized });
    const { text, remarks } = await fetchJson(`/${files[current].id}/download/${version}?${query}`);
    const name = `${files[current].name.replace(/(\.\w+)?(\.zst)?$/, "")}.${version}.json`;
    const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    createElement("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    const settings = `, at a budget of ${formatCount(budget, "token")} and keeping ${formatCount(keep, "turn")}`;
    showAlert([`Saved ${name}${version === "compacted" ? settings : ""}.`, ...remarks].join("\n"), "info");
  });

function setTheme(theme) {
  document.documentElement.style.colorScheme = theme;
}

function registerViewListeners() {
  const names = Object.keys(VIEWS);
  const switchView = (view) => (updatePage({ view }), getElement(`tab-${view}`).focus());
  for (const name of names) getElement(`tab-${name}`).onclick = () => switchView(name);
  getElement("tabs").onkeydown = ({ key }) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (offset) switchView(names.at((names.indexOf(state.view) + offset) % names.length));
  };
  addEventListener("keydown", (event) => {
    const isTyping = event.target.closest?.("input:is([type=search], [type=number]), dialog");
    if (!state.files.length || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    const view = names[Number(event.key) - 1];
    if (view) switchView(view);
    else if (event.key === "/") focusSearch();
    else if (event.key === "Escape") focusList();
    else return;
    event.preventDefault();
  });
  getElement("downloads").onclick = ({ target }) => target.value && downloadFile(target.value);
  getElement("theme").onclick = () => {
    const isDark = state.theme ? state.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    updateState({ theme: isDark ? "light" : "dark" });
    setTheme(state.theme);
  };
}

function restoreFromUrl() {
  const { ids, options } = parseUrlState();
  setTheme(options.theme);
  runWithBusyState(async () => {
    const results = await Promise.allSettled(ids.map((id) => fetchJson(`/${id}`)));
    const files = results.flatMap(({ value }) => value ?? []);
    const current = files[options.current] ? options.current : files.length - 1;
    updatePage({ ...options, files, current, view: options.view || getInitialView(files) });
    const failed = results.find(({ reason }) => reason);
    if (failed) throw failed.reason;
  });
}

registerFileListeners(showFiles);
registerViewListeners();
addEventListener("hashchange", restoreFromUrl);
addEventListener("unhandledrejection", ({ reason }) => showAlert(reason.message));
restoreFromUrl();
