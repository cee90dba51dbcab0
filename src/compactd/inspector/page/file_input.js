// File input by file picker, drag and drop, or paste.
import {
  createElement,
  fetchJson,
  getElement,
  renderInlineCode,
  runWithBusyState,
  showAlert,
} from "./dom.js";
import { state } from "./state.js";

let showFiles = null;

export const openFilePicker = () => getElement("picker").click();

const uploadFile = (name, body) =>
  fetchJson(`?name=${encodeURIComponent(name)}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body,
  });

async function orderFilePair(first, second) {
  const { before, related } = await fetchJson(`/${first.id}/pair/${second.id}`);
  return { files: before === first.id ? [first, second] : [second, first], related };
}

/** Display `file`. Pair it with an open file if they are related or the Compare view needs a second file. */
async function addFile(file) {
  const isCompareRequested = state.view === "compare" && state.files.length === 1;
  // A file that the server has evicted cannot be compared.
  const results = await Promise.allSettled(state.files.map((openFile) => orderFilePair(openFile, file)));
  const pairs = results.flatMap(({ value }) => value ?? []);
  const pair = isCompareRequested ? pairs[0] : pairs.find(({ related }) => related);
  const renderAction = (label, files) => createElement("button", { onclick: () => showFiles(files) }, label);
  const names = state.files.map(({ name }) => name).join(" and ");
  showFiles(pair?.files ?? [file]);
  if (pair) {
    showAlert(
      `${file.name} is compared with the file that was open.`,
      "info",
      renderAction("Open it alone", [file]),
    );
  } else if (pairs.length) {
    showAlert(`${file.name} replaced ${names}.`, "info", renderAction("Compare instead", pairs[0].files));
  }
}

const openFiles = (selectedFiles) =>
  runWithBusyState(async () => {
    if (selectedFiles.length > 2) throw new Error(`Expected one or two files, got ${selectedFiles.length}.`);
    const [first, second] = await Promise.all(
      selectedFiles.map((file) =>
        uploadFile(file.name, file).catch((error) => {
          throw new Error(`${file.name}: ${error.message}`);
        }),
      ),
    );
    if (second) showFiles((await orderFilePair(first, second)).files);
    else if (first) await addFile(first);
  });

/** Show the unparsable `text` in the paste dialog, with the caret at the error position. */
function showPasteError(text, { message, line, column }) {
  const textArea = getElement("pasted");
  textArea.value = text;
  getElement("paste-error").replaceChildren(...renderInlineCode(message));
  getElement("paste-dialog").showModal();
  textArea.blur();
  if (line) {
    const lines = textArea.value.split("\n", line);
    // The server counts code points, whereas the browser counts UTF-16 code units.
    const linePrefix = [...lines.pop()].slice(0, column - 1).join("");
    const offset = [...lines, linePrefix].join("\n").length;
    textArea.setSelectionRange(offset, offset);
  }
  textArea.focus(); // Gaining the focus scrolls to the caret.
}

const openText = (text) =>
  runWithBusyState(async () => {
    const file = await uploadFile("pasted.json", text).catch((error) => showPasteError(text, error));
    if (!file) return;
    getElement("paste-dialog").close();
    getElement("pasted").value = "";
    await addFile(file);
  });

/** Register the file input listeners. `onFiles(files)` receives one file, or two in chronological order. */
export function registerFileListeners(onFiles) {
  showFiles = onFiles;
  getElement("open").onclick = getElement("choose").onclick = openFilePicker;
  getElement("picker").onchange = ({ target }) =>
    openFiles([...target.files]).then(() => (target.value = ""));
  getElement("paste").onclick = () => getElement("paste-dialog").showModal();
  getElement("inspect").onclick = () => openText(getElement("pasted").value);
  getElement("pasted").oninput = getElement("paste-dialog").onclose = () =>
    getElement("paste-error").replaceChildren();
  addEventListener("paste", (event) => {
    if (event.target.closest?.("input, dialog")) return;
    const { files } = event.clipboardData;
    const text = event.clipboardData.getData("text");
    if (files.length) openFiles([...files]);
    else if (text.trim()) openText(text);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
      if (type === "drop") openFiles([...event.dataTransfer.files]);
    });
  }
}
