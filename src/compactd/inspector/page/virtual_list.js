// A virtualized list box that renders only the visible rows.
import { createElement } from "./dom.js";

const MAX_HEIGHT_PX = 8_000_000; // Browsers cap element height, so taller lists scale the scroll offset.
const OVERSCAN_ROWS = 8;
let listCount = 0;

export const focusList = () => document.querySelector(".list")?.focus();

/**
 * Return an `onOpen` handler for a list with a detail `pane`. Enter focuses the pane. If the layout hides
 * the pane, a click or Enter calls `openDialog`.
 */
export const createOpenHandler = (pane, openDialog) => (index, event) => {
  if (!pane.checkVisibility()) openDialog(index);
  else if (event.key) pane.focus();
};

export function createVirtualList({ label, count, rowHeight, renderRow, onSelect, onOpen }) {
  const prefix = `list${listCount++}-`;
  const rows = createElement(".rows", { role: "presentation" });
  const height = Math.min(count * rowHeight, MAX_HEIGHT_PX);
  const track = createElement(
    "",
    { role: "presentation", style: { height: `${height}px`, overflow: "clip" } },
    rows,
  );
  const element = createElement(".list", { role: "listbox", tabindex: 0, "aria-label": label }, track);
  let selectedIndex = -1;

  const getScrollScale = () =>
    height < MAX_HEIGHT_PX ? 1 : (count * rowHeight - element.clientHeight) / (height - element.clientHeight);
  const countVisibleRows = () => Math.floor(element.clientHeight / rowHeight);

  function renderOption(index) {
    const item = renderRow(index);
    item.id = prefix + index;
    item.dataset.index = index;
    item.style.height = `${rowHeight}px`;
    const ariaProperties = {
      role: "option",
      ariaSelected: index === selectedIndex,
      ariaPosInSet: index + 1,
      ariaSetSize: count,
    };
    return Object.assign(item, ariaProperties);
  }

  function renderRows() {
    const offset = element.scrollTop * getScrollScale();
    const first = Math.max(0, Math.floor(offset / rowHeight) - OVERSCAN_ROWS);
    const length = Math.min(count - first, countVisibleRows() + 2 * (OVERSCAN_ROWS + 1));
    rows.style.transform = `translateY(${element.scrollTop - offset + first * rowHeight}px)`;
    rows.replaceChildren(...Array.from({ length }, (_, index) => renderOption(first + index)));
  }

  /** Select the row at `index`. `hit` is the index of the search hit in that row, if any. */
  function selectRow(index, { center = false, hit } = {}) {
    if (!count) return;
    selectedIndex = Math.max(0, Math.min(count - 1, index));
    const top = selectedIndex * rowHeight;
    const maxRowOffset = element.clientHeight - rowHeight;
    const offset = center
      ? top - maxRowOffset / 2
      : Math.max(top - maxRowOffset, Math.min(top, element.scrollTop * getScrollScale()));
    element.scrollTop = offset / getScrollScale();
    element.setAttribute("aria-activedescendant", prefix + selectedIndex);
    renderRows();
    onSelect?.(selectedIndex, hit);
  }

  element.addEventListener("scroll", renderRows, { passive: true });
  element.addEventListener("click", (event) => {
    const item = event.target.closest("[role=option]");
    if (!item || !getSelection().isCollapsed) return;
    selectRow(Number(item.dataset.index));
    onOpen?.(selectedIndex, event);
  });
  element.addEventListener("keydown", (event) => {
    const pageSize = countVisibleRows();
    const offset = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: pageSize,
      PageUp: -pageSize,
      Home: -count,
      End: count,
    }[event.key];
    if (offset) selectRow(selectedIndex + offset);
    else if (event.key === "Enter" && selectedIndex >= 0) onOpen?.(selectedIndex, event);
    else return;
    event.preventDefault();
  });
  new ResizeObserver(renderRows).observe(element);
  return { element, selectRow, renderRows };
}
