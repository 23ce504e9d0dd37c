// The map as a whole: drawing a frame, and the mouse and touch gestures.

const SEA_COLOR = "#dceaf4";
const CLICK_TOLERANCE_PIXELS = 12;
const MIN_DRAG_PIXELS = 6; // A shorter pointer movement is a click.
const SELECTION_MARGIN_RADII = 8;

let isDrawScheduled = false;

function scheduleMapDraw() {
  if (!isDrawScheduled) requestAnimationFrame(drawMap);
  isDrawScheduled = true;
}

function formatCaption(scene, visibleScenes) {
  if (scene) return joinParts(scene.name, formatTime(scene.time), scene.status !== "ok" && scene.status);
  const otherCount = countWhere(scenes, ({ isShown, view }) => isShown && view && view !== viewport.view);
  const otherScenes = otherCount && viewport.view === "map" && `${otherCount} without a georeference in the Scenes tab`;
  return joinParts(formatCount(visibleScenes.length, "scene"), otherScenes);
}

function drawMap() {
  isDrawScheduled = false;
  Object.assign(canvas, { width: viewport.width * devicePixelRatio, height: viewport.height * devicePixelRatio });
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { fillStyle: SEA_COLOR, lineJoin: "round", font: "12px system-ui, sans-serif" });
  context.fillRect(0, 0, viewport.width, viewport.height);
  drawnLabels = [];

  const activeScene = getFilterScene() ?? state.selection?.scene;
  const visibleScenes = getVisibleScenes(activeScene);
  const captionScene = activeScene ?? (visibleScenes.length === 1 ? visibleScenes[0] : undefined);
  drawScenes(visibleScenes);
  drawShips(activeScene);
  drawScaleBar(captionScene?.view && captionScene);
  if (viewport.view === "map") drawAoi();
  drawSceneLabels(visibleScenes);
  if (viewport.view === "map") drawGraticule();
  getElement("caption").textContent = formatCaption(captionScene, visibleScenes);
}

/** Shows the georeferenced scenes among `candidates`, or if there are none, the others. */
function zoomToScenes(candidates) {
  const view = candidates.some((scene) => scene.view === "map") ? "map" : "sheet";
  const viewScenes = candidates.filter((scene) => scene.view === view);
  if (!viewScenes.length) return;
  const bounds = computeBounds(viewScenes.flatMap((scene) => toPoints(scene.bounds)));
  zoomToBounds(view, bounds);
  if (view === "map" && viewScenes.some(isSmallScene)) zoomToBounds(view, bounds, MARKER_SIZE_PIXELS + 12);
}

function zoomToFit() {
  const zone = zones.find(({ name }) => name === getValue("zone"));
  if (zone && getFilterScene()?.view !== "sheet") zoomToBounds("map", zone.bounds);
  else zoomToScenes(scenes.filter(({ isShown }) => isShown));
}

function zoomToItem({ scene, center: [x, y], radius }) {
  const margin = SELECTION_MARGIN_RADII * radius;
  zoomToBounds(scene.view, [x - margin, y - margin, x + margin, y + margin]);
}

function handleMapClick(point) {
  const getDistance = ([x, y]) => Math.hypot(x - point[0], y - point[1]);
  const marker = sceneMarkers.find(({ x, y }) => getDistance([x, y]) < MARKER_SIZE_PIXELS / 2);
  if (marker) return zoomToScenes(marker.scenes);
  const [nearest] = getVisibleItems([...state.filtered.ships, ...state.filtered.undetected])
    .map((item) => ({ item, distance: getDistance(viewToScreen(item.center)) }))
    .filter(({ item, distance }) => distance < item.radius * viewport.zoom + CLICK_TOLERANCE_PIXELS)
    .sort((a, b) => a.distance - b.distance);
  if (nearest) selectItem(nearest.item, isDrawnAsDot(nearest.item));
}

/** Returns the center of the pointers, and the distance between the first two. */
function measurePointers(pointers) {
  const [[x0, y0], [x1, y1] = [x0, y0]] = pointers.values();
  return { center: [(x0 + x1) / 2, (y0 + y1) / 2], spread: Math.hypot(x1 - x0, y1 - y0) };
}

function setUpMap() {
  const pointers = new Map(); // The screen position of each pointer that is down.
  let dragDistance = 0;
  canvas.onpointerdown = ({ pointerId, offsetX, offsetY }) => {
    dragDistance = pointers.size ? Infinity : 0;
    pointers.set(pointerId, [offsetX, offsetY]);
    canvas.setPointerCapture(pointerId);
  };
  canvas.onpointermove = ({ pointerId, offsetX, offsetY }) => {
    if (!pointers.has(pointerId)) return;
    const before = measurePointers(pointers);
    const after = measurePointers(pointers.set(pointerId, [offsetX, offsetY]));
    dragDistance += Math.hypot(after.center[0] - before.center[0], after.center[1] - before.center[1]);
    zoomBy(before.spread && after.spread ? after.spread / before.spread : 1, before.center, after.center);
  };
  canvas.onpointerup = canvas.onpointercancel = ({ pointerId }) => pointers.delete(pointerId);
  canvas.onclick = ({ offsetX, offsetY }) => {
    if (dragDistance < MIN_DRAG_PIXELS) handleMapClick([offsetX, offsetY]);
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    const deltaScale = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 400 : 12;
    zoomBy(Math.exp(-event.deltaY / deltaScale), [event.offsetX, event.offsetY]);
  };
  getElement("zoom-in").onclick = () => zoomBy(2);
  getElement("zoom-out").onclick = () => zoomBy(0.5);

  const updateSize = () => {
    Object.assign(viewport, { width: canvas.clientWidth, height: canvas.clientHeight });
    scheduleMapDraw();
  };
  updateSize();
  new ResizeObserver(updateSize).observe(canvas);
}
