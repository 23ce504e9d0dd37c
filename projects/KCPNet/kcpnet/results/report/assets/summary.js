// The counts, the notices, the legend, and the explanation of an empty list.

const MAX_LISTED_MODELS = 3;
const STATUS_NOTICES = {
  failed: "Failed and not searched",
  pending: "Not searched, because the run stopped or the result is missing",
  nodata: "Not searched, because there are no valid pixels",
  outside: "Not searched, because the AOI or the water mask excludes it",
  excluded: "Not searched, because the cloud cover exceeds --max-cloud",
  cloudy: "Clouds may hide ships",
};

function formatModel({ model, score_threshold: threshold }) {
  return model && `model ${model}${threshold === undefined ? "" : `, score threshold ${Number(threshold.toFixed(4))}`}`;
}

const modelDescriptions = getDistinct(scenes.map(formatModel)).slice(0, MAX_LISTED_MODELS).join("; ");
const hasSearchedScene = scenes.some(({ isSearched }) => isSearched);

function formatSummary() {
  const { ships } = state.filtered;
  const formatShare = (count, total, noun) =>
    (count < total ? `${formatNumber(count)} of ` : "") + formatCount(total, noun);
  const searchedCount = countWhere(scenes, ({ isSearched, isShown }) => isSearched && isShown);
  const shipShare = formatShare(countWhere(ships, isCountedShip), countWhere(detections, isCountedShip), "ship");
  const formatSubset = (predicate, text) => {
    const count = countWhere(ships, predicate);
    return count && `${formatNumber(count)} ${text}`;
  };
  if (!hasSearchedScene) return "No scene was searched";
  return joinParts(
    `${shipShare} in ${formatShare(searchedCount, scenes.length, "scene")}`,
    formatSubset((detection) => detection.status === "dark" && isCountedShip(detection), "dark"),
    formatSubset(({ decision }) => decision === "rejected", "rejected"),
    formatSubset(({ decision, row }) => decision !== "rejected" && row.duplicate_of, "duplicate"),
    formatSubset(
      ({ decision, row }) => decision !== "rejected" && !row.duplicate_of && row.infrastructure,
      "infrastructure",
    ),
  );
}

function addNotice(text, className = "") {
  const notices = getElement("notices");
  if ([...notices.children].some((notice) => notice.textContent === text)) return;
  notices.append(createElement("p", { className }, text));
}

/** Adds a notice that names the first of `affectedScenes`, if there are any. */
function addSceneNotice(title, affectedScenes, getMessage, className) {
  if (!affectedScenes.length) return;
  const [scene, otherCount] = [affectedScenes[0], affectedScenes.length - 1];
  const cause = getMessage(scene) ? `. ${getMessage(scene)}` : "";
  const others = otherCount ? ` and ${formatNumber(otherCount)} more (see the Scenes tab)` : "";
  addNotice(`${title}: ${scene.name}${others}${cause}`, className);
}

function setUpSummary() {
  for (const [status, title] of Object.entries(STATUS_NOTICES)) {
    const affectedScenes = scenes.filter((scene) => scene.status === status);
    const isFailure = status === "failed";
    addSceneNotice(title, affectedScenes, ({ message }) => isFailure && message, isFailure ? "error" : "");
  }
  const warnedScenes = scenes.filter(({ status, message }) => status === "ok" && message);
  addSceneNotice("Warning", warnedScenes, ({ message }) => message);
  addSceneNotice("No AIS coverage", scenes.filter(({ ais }) => ais?.warning), ({ ais }) => ais.warning);
  if (scenes.some((scene) => scene.omitted_boxes)) {
    addNotice(`This page has only the ${formatNumber(detections.length)} highest scores. The run's CSV file lists all.`);
  }
  getElement("models").textContent = modelDescriptions && `· ${modelDescriptions}`;

  const statuses = getDistinct(detections.map(({ status }) => status));
  const legendEntries = [
    ...statuses.map((status) => ["■", getColor({ status }), STATUS_STYLES[status]?.label ?? status]),
    scenes.some(({ undetected }) => undetected.length) && ["◆", UNDETECTED_COLOR, "undetected"],
    scenes.some(({ tracks }) => tracks.length) && ["╍", STATUS_STYLES.matched.color, "AIS track"],
    aoiRings.length && ["╍", AOI_COLOR, "AOI"],
  ];
  for (const [symbol, color, label] of legendEntries.filter(Boolean)) {
    const icon = createElement("i", { style: `color: ${color}` }, symbol);
    getElement("legend").append(createElement("span", {}, icon, label));
  }
}

/** Returns a heading and paragraphs that say why the list is empty. */
function explainEmptyList() {
  if (state.tab !== "ships") return ["Nothing passes the filters"];
  const scene = getFilterScene();
  const shownScenes = scenes.filter(({ isShown }) => isShown);
  if (!shownScenes.length || shownScenes.some(({ detections }) => detections.length)) {
    return ["No detection passes the filters", "Clear shows all detections again."];
  }
  const searchedCount = countWhere(shownScenes, ({ isSearched }) => isSearched);
  if (!searchedCount) return ["Not searched", scene?.message ?? "The Scenes tab gives the cause for each input."];
  const models = scene ? formatModel(scene) : modelDescriptions;
  return [
    "No ships detected",
    `Searched ${formatCount(searchedCount, "scene")}${models ? ` with ${models}` : ""}.`,
    "A lower --score-threshold finds fainter ships, with more false positives.",
  ];
}

function renderSummary() {
  const { ships } = state.filtered;
  getElement("count").textContent = formatSummary();
  const reviewedCount = countWhere(ships, ({ decision }) => decision);
  getElement("progress").textContent = `${formatNumber(reviewedCount)} of ${formatNumber(ships.length)} reviewed`;
  getElement("undo").disabled = !undoStack.length;
  for (const scope of ["reviewed", "filtered"]) {
    const count = getScopeDetections(scope).length;
    getElement(`${scope}-count`).textContent = formatCount(count, `${scope} detection`);
    for (const button of document.querySelectorAll(`[data-scope=${scope}]`)) button.disabled = !count;
  }
  const isEmpty = !state.filtered[state.tab].length;
  getElement("empty").hidden = !isEmpty;
  if (isEmpty) {
    const [heading, ...paragraphs] = explainEmptyList();
    const elements = paragraphs.map((text) => createElement("p", {}, text));
    getElement("empty").replaceChildren(createElement("b", {}, heading), ...elements);
  }
  if (!isStorageWorking) addNotice("This browser does not store the decisions. Download them before you leave.", "error");
}
