// The user's actions, and the start of the page.

function refreshPage() {
  applyFilters();
  renderSummary();
  renderList();
  scheduleMapDraw();
}

/** Highlights a detection or an undetected vessel on the map, and scrolls its row into view. */
function selectItem(item, shouldZoom) {
  state.selection = item;
  state.tab = item.corners ? "ships" : "undetected";
  refreshPage();
  scrollToItem(item);
  if (shouldZoom) zoomToItem(item);
}

function moveSelection(step) {
  const items = state.filtered[state.tab];
  const isSceneTab = state.tab === "scenes";
  const item = items[items.indexOf(isSceneTab ? getFilterScene() : state.selection) + step];
  if (item && isSceneTab) toggleScene(item);
  else if (item) selectItem(item, true);
}

/** Filters by `scene`, or if that is the filter already, shows all scenes. */
function toggleScene(scene) {
  getElement("scene").value = scene === getFilterScene() ? "" : scenes.indexOf(scene);
  showOverview();
  scrollToItem(scene);
}

function showOverview() {
  state.selection = null;
  refreshPage();
  zoomToFit();
}

/** Records a decision on the selected detection, and selects the next one. */
function decideSelection(decision) {
  const { ships } = state.filtered;
  const index = ships.indexOf(state.selection);
  if (index < 0 || state.tab !== "ships") return;
  recordDecisions([[state.selection, decision]]);
  if (ships[index + 1]) selectItem(ships[index + 1], true);
  else refreshPage();
}

function undoLastDecision() {
  const detection = undoDecisions();
  refreshPage();
  if (state.filtered.ships.includes(detection)) selectItem(detection, true);
}

async function restoreDecisions({ target }) {
  const [file] = target.files;
  const changes = await file.text().then(parseDecisions).catch(() => []);
  if (changes.length) recordDecisions(changes);
  else addNotice(`${file.name} is not a GeoJSON download with decisions on these detections.`, "error");
  target.value = "";
  refreshPage();
}

const KEY_ACTIONS = {
  arrowdown: () => moveSelection(1),
  arrowright: () => moveSelection(1),
  arrowup: () => moveSelection(-1),
  arrowleft: () => moveSelection(-1),
  a: () => decideSelection("accepted"),
  r: () => decideSelection("rejected"),
  u: undoLastDecision,
  "ctrl+z": undoLastDecision,
};

function handleKey(event) {
  const action = KEY_ACTIONS[(event.ctrlKey || event.metaKey ? "ctrl+" : "") + event.key.toLowerCase()];
  if (!action || event.altKey || event.target.matches("input, select")) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) action(); // A held key must not decide on unseen ships.
}

function setUpControls() {
  const [filters, menu] = [getElement("filters"), getElement("download-menu")];
  const handleFilterInput = ({ target }) => {
    if (target.matches("#sort, #length-unit, #clear-filters")) sortDetections();
    list.scrollTop = 0;
    if (target.matches("#scene, #zone, #clear-filters, [type=date]")) showOverview();
    else refreshPage();
  };
  filters.oninput = getElement("sort").oninput = handleFilterInput;
  filters.onsubmit = (event) => event.preventDefault();
  getElement("clear-filters").onclick = (event) => {
    filters.reset();
    handleFilterInput(event);
  };
  getElement("toggle-filters").onclick = ({ target }) => (target.ariaExpanded = target.ariaExpanded !== "true");
  getElement("fit").onclick = showOverview;
  getElement("undo").onclick = undoLastDecision;
  getElement("restore").onchange = restoreDecisions;
  for (const button of menu.querySelectorAll("button")) button.onclick = () => downloadDetections(button.dataset);
  menu.hidden = !detections.length;

  // A select that keeps the focus after a mouse choice would take the review keys.
  let isUsingPointer = false;
  document.onpointerdown = ({ target }) => {
    isUsingPointer = true;
    if (!menu.contains(target)) menu.open = false;
  };
  document.onchange = ({ target }) => {
    if (isUsingPointer && target.matches("select")) list.focus();
  };
  document.onkeydown = (event) => {
    isUsingPointer = false;
    handleKey(event);
  };
  // Another tab has changed the decisions.
  window.onstorage = () => {
    loadDecisions();
    refreshPage();
  };
}

getElement("map-panel").hidden = !scenes.some(({ view }) => view);
if (!hasSearchedScene) state.tab = "scenes";
loadDecisions();
setUpFilters();
setUpSummary();
setUpList();
setUpControls();
refreshPage();
setUpMap();
zoomToFit();
