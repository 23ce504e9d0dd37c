// The tabs and their list. It is virtualized: only the rows near the viewport exist, so its length costs nothing.

const ROW_HEIGHT_PIXELS = 96;
const OVERSCAN_ROWS = 3; // Rendered above and below the visible rows.
const TABS = {
  ships: { title: "Detections", createRow: createShipRow },
  undetected: { title: "Undetected", createRow: createUndetectedRow },
  scenes: { title: "Scenes", createRow: createSceneRow },
};

const list = getElement("list");
let rowElements = new Map(); // The rendered rows, by item. Scrolling reuses them.

function renderRows() {
  const items = state.filtered[state.tab];
  getElement("rows").style.height = `${items.length * ROW_HEIGHT_PIXELS}px`;
  const start = Math.max(Math.floor(list.scrollTop / ROW_HEIGHT_PIXELS) - OVERSCAN_ROWS, 0);
  const rowCount = Math.ceil(list.clientHeight / ROW_HEIGHT_PIXELS) + 2 * OVERSCAN_ROWS;
  const entries = items.slice(start, start + rowCount).map((item, index) => {
    const row = rowElements.get(item) ?? TABS[state.tab].createRow(item);
    Object.assign(row, { role: "listitem", ariaCurrent: item === state.selection || item === getFilterScene() });
    Object.assign(row.style, { top: `${(start + index) * ROW_HEIGHT_PIXELS}px`, height: `${ROW_HEIGHT_PIXELS}px` });
    return [item, row];
  });
  rowElements = new Map(entries);
  getElement("rows").replaceChildren(...rowElements.values());
}

function renderList() {
  for (const [name, { title }] of Object.entries(TABS)) {
    const textContent = `${title} ${formatNumber(state.filtered[name].length)}`;
    Object.assign(getElement(`${name}-tab`), { textContent, ariaSelected: name === state.tab });
  }
  getElement("sort").hidden = getElement("review-bar").hidden = state.tab !== "ships" || !detections.length;
  rowElements.clear();
  renderRows();
}

function scrollToItem(item) {
  const rowTop = state.filtered[state.tab].indexOf(item) * ROW_HEIGHT_PIXELS;
  list.scrollTop = Math.min(Math.max(list.scrollTop, rowTop + ROW_HEIGHT_PIXELS - list.clientHeight), rowTop);
  renderRows();
}

function setUpList() {
  for (const name of Object.keys(TABS)) {
    getElement(`${name}-tab`).onclick = () => {
      state.tab = name;
      list.scrollTop = 0;
      refreshPage();
    };
  }
  getElement("undetected-tab").hidden = !scenes.some(({ undetected }) => undetected.length);
  list.onscroll = renderRows;
  new ResizeObserver(renderRows).observe(list);
}
