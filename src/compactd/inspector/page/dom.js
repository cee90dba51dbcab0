// DOM and HTTP helpers. Elements are built from text nodes, never markup, so file content cannot inject HTML.

const PAGE_SIZE = 200;

/** Create an element from `("tag.class", {attributes, style, onevent}, ...children)`. Skip falsy children. */
export function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.entries(value).forEach((rule) => element.style.setProperty(...rule));
    else if (value != null) element.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

export const getElement = (id) => document.getElementById(id);
export const formatNumber = (value) => value.toLocaleString("en-US");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const toCssPercent = (part, total) => `${total ? (100 * part) / total : 0}%`;

export function formatPercent(part, total) {
  const value = total ? (100 * part) / total : 0;
  if (value > 99 && value < 100) return ">99%";
  return value > 0 && value < 1 ? "<1%" : `${Math.round(value)}%`;
}

/** Return the nodes for `text`, with backtick-delimited spans as `code` elements. */
export const renderInlineCode = (text) =>
  text.split(/`([^`]+)`/).map((segment, index) => (index % 2 ? createElement("code", segment) : segment));

export function showDialog(title, ...body) {
  getElement("detail-body").replaceChildren(createElement("h2", title), ...body);
  getElement("detail-dialog").showModal();
  getElement("detail-body").scrollTop = 0;
}

export const renderCard = (className, title, aside, ...body) =>
  createElement(
    `section.card.${className}`,
    createElement("header", createElement("h2", title), aside && createElement(".aside", aside)),
    body,
  );

/** Render one page of `items` from `start`, and a button that loads the next page. */
export function renderPaginatedList(items, renderItem, start = 0) {
  const end = start + PAGE_SIZE;
  function showNextPage({ target }) {
    const nextElements = renderPaginatedList(items, renderItem, end);
    target.replaceWith(...nextElements);
    nextElements[0].focus();
  }
  const elements = items.slice(start, end).map(renderItem);
  if (items.length <= end) return elements;
  return [
    ...elements,
    createElement(
      "button.more",
      { onclick: showNextPage },
      `Show more (${formatNumber(items.length - end)} left)`,
    ),
  ];
}

/** Show `message` above the view with an optional `actionButton`. An empty `message` hides the alert. */
export function showAlert(message, severity = "bad", actionButton = "") {
  const alert = getElement("alert");
  const closeButton = createElement(
    "button.icon",
    { "aria-label": "Dismiss", onclick: () => showAlert("") },
    "×",
  );
  alert.className = `alert ${severity}`;
  alert.replaceChildren(createElement("p", renderInlineCode(message)), actionButton, closeButton);
  alert.hidden = !message;
}

export async function runWithBusyState(task) {
  showAlert("");
  document.body.ariaBusy = true;
  await task().catch((error) => showAlert(error.message));
  document.body.ariaBusy = false;
}

export async function fetchJson(path, options) {
  const response = await fetch(`documents${path}`, options).catch(() => {
    throw new Error("The inspector has stopped. Run `compactd inspect` again.");
  });
  const fallbackBody = {
    error: { message: `The inspector returned an invalid response (HTTP status ${response.status}).` },
  };
  const body = await response.json().catch(() => fallbackBody);
  if (body.error) throw Object.assign(new Error(), body.error);
  return body;
}

/** Wrap `job` so that calls run one at a time. Superseded calls are skipped or their results discarded. */
export function coalesceCalls(job, onResult, onError) {
  let isRunning = false;
  let pendingArgs = null;
  return async (...args) => {
    pendingArgs = args;
    if (isRunning) return;
    isRunning = true;
    let outcome;
    while (pendingArgs) {
      const nextArgs = pendingArgs;
      pendingArgs = null;
      [outcome] = await Promise.allSettled([job(...nextArgs)]);
    }
    isRunning = false;
    outcome.reason ? onError(outcome.reason) : onResult(outcome.value);
  };
}

/**
 * Return a function that reloads `element` by passing the result of `job` to `render`. The element is
 * dimmed while loading and shows the message on error. Nothing is rendered once it is detached.
 */
export function createLoader(element, job, render) {
  const wrapCallback = (callback) => (outcome) => (
    (element.ariaBusy = false),
    element.isConnected && callback(outcome)
  );
  const showError = ({ message }) =>
    element.replaceChildren(
      createElement("p.alert", { role: "alert" }, createElement("span", renderInlineCode(message))),
    );
  const runJob = coalesceCalls(job, wrapCallback(render), wrapCallback(showError));
  return (...args) => ((element.ariaBusy = true), runJob(...args));
}
