// The scenes' overviews and footprints, the markers of scenes that are too small to see, and the AOI.

const MIN_OVERVIEW_PIXELS = 24; // A smaller scene is drawn as a rectangle, and may get a marker.
const MIN_LABELED_SCENE_PIXELS = 120;
const MAX_LABELED_SCENES = 300;
const MAX_LABEL_NAME_LENGTH = 24;
const MARKER_SIZE_PIXELS = 64;
const MARKER_SPACING_PIXELS = [110, 90]; // Scenes that are closer on both axes share a marker.
const FOOTPRINT_COLOR = "#4d7391";
const AOI_COLOR = "#2bb673";

let sceneMarkers = []; // The markers of the current frame, as {x, y, scenes}.

const getScreenSize = ([x0, y0, x1, y1]) => Math.max(x1 - x0, y1 - y0) * viewport.zoom;
const isSmallScene = (scene) => getScreenSize(scene.bounds) < MIN_OVERVIEW_PIXELS;

/** Returns the scenes to draw, from bottom to top. `activeScene` is on top. */
function getVisibleScenes(activeScene) {
  return scenes
    .filter((scene) => scene.isShown && scene.view === viewport.view && isOnScreen(boundsToScreen(scene.bounds)))
    .sort((a, b) => (a === activeScene) - (b === activeScene));
}

function drawScenes(visibleScenes) {
  // Of a time series with one footprint, only the top scene can be seen.
  const getExtentKey = ({ footprint }) => footprint.flatMap(viewToScreen).map(Math.round).join();
  const largeScenes = visibleScenes.filter((scene) => !isSmallScene(scene));
  const topScenes = new Set(new Map(largeScenes.map((scene) => [getExtentKey(scene), scene])).values());
  context.fillStyle = FOOTPRINT_COLOR;
  for (const scene of visibleScenes) {
    const [x0, y0, x1, y1] = boundsToScreen(scene.bounds);
    if (isSmallScene(scene)) context.fillRect(x0, y0, Math.max(x1 - x0, 3), Math.max(y1 - y0, 3));
    if (!topScenes.has(scene)) continue;
    context.save();
    tracePath(scene.footprint.map(viewToScreen));
    strokePath(FOOTPRINT_COLOR, 3);
    context.fill();
    context.clip();
    if (scene.overview) drawImage(scene.overview, [x1 - x0, 0, 0, y1 - y0, x0, y0]);
    context.restore();
  }
}

function formatSceneLabel(group) {
  const { name, status } = group[0];
  const shortName = name.length > MAX_LABEL_NAME_LENGTH ? `${name.slice(0, MAX_LABEL_NAME_LENGTH - 1)}…` : name;
  const shipCount = group.reduce((count, scene) => count + scene.shipCount, 0);
  const outcome = group.some(({ isSearched }) => isSearched) ? formatCount(shipCount, "ship") : status;
  return joinParts(group.length > 1 ? formatCount(group.length, "scene") : shortName, outcome);
}

/** Groups scenes by the position of their centers on the screen, and returns {x, y, scenes} for each group. */
function groupScenes(scenesToGroup, [spacingX, spacingY]) {
  const groups = [];
  for (const scene of scenesToGroup) {
    const [x0, y0, x1, y1] = boundsToScreen(scene.bounds);
    const [x, y] = [(x0 + x1) / 2, (y0 + y1) / 2];
    const group = groups.find((group) => Math.abs(group.x - x) < spacingX && Math.abs(group.y - y) < spacingY);
    if (group) group.scenes.push(scene);
    else groups.push({ x, y, scenes: [scene] });
  }
  return groups;
}

function drawSceneLabels(visibleScenes) {
  sceneMarkers = [];
  if (visibleScenes.length > MAX_LABELED_SCENES) return;
  if (viewport.view === "map") sceneMarkers = groupScenes(visibleScenes.filter(isSmallScene), MARKER_SPACING_PIXELS);
  for (const { x, y, scenes: group } of sceneMarkers) {
    const [size, radius] = [MARKER_SIZE_PIXELS, MARKER_SIZE_PIXELS / 2];
    context.save();
    context.beginPath();
    context.arc(x, y, radius, 0, 2 * Math.PI);
    strokePath("white", 6);
    context.fillStyle = FOOTPRINT_COLOR;
    context.fill();
    context.clip();
    if (group[0].overview) drawImage(group[0].overview, [size, 0, 0, size, x - radius, y - radius]);
    context.restore();
    drawLabel(formatSceneLabel(group), x, y + radius + 4);
  }
  if (visibleScenes.length < 2) return;
  const labeledScenes = visibleScenes.filter(({ bounds }) => getScreenSize(bounds) >= MIN_LABELED_SCENE_PIXELS);
  for (const { x, scenes: group } of groupScenes(labeledScenes, [MIN_OVERVIEW_PIXELS, MIN_OVERVIEW_PIXELS])) {
    drawLabel(formatSceneLabel(group), x, boundsToScreen(group[0].bounds)[3] - LABEL_HEIGHT_PIXELS - 4);
  }
}

function drawAoi() {
  for (const ring of aoiRings) {
    tracePath(ring.map(viewToScreen));
    strokePath(AOI_COLOR, 2, [8, 4]);
  }
  for (const { name, bounds } of zones) {
    const [x0, y0, x1] = boundsToScreen(bounds);
    if (getScreenSize(bounds) >= MIN_OVERVIEW_PIXELS) drawLabel(name, (x0 + x1) / 2, y0 + 4, "#c9f2dc");
  }
}
