// The detections, the AIS tracks and the undetected vessels on the map.

const MAX_MAP_THUMBNAILS = 400;
const MAX_MAP_OUTLINES = 2000; // More detections are all drawn as small dots, which is faster and shows their density.
const MIN_OUTLINE_RADIUS_PIXELS = 4; // A smaller detection is drawn as a dot.
const MIN_THUMBNAIL_RADIUS_PIXELS = 8;
const INACTIVE_OPACITY = 0.35; // Of the ships of other scenes than the selected one, which its image may not show.

const isDrawnAsDot = ({ radius }) => radius * viewport.zoom < MIN_OUTLINE_RADIUS_PIXELS;

/** Returns the detections or undetected vessels among `items` that are on the screen. */
function getVisibleItems(items) {
  return items.filter(({ center, radius, scene }) => {
    const [x, y] = viewToScreen(center);
    const margin = 3 * radius * viewport.zoom + 4;
    return scene.view === viewport.view && isOnScreen([x - margin, y - margin, x + margin, y + margin]);
  });
}

/** The overview of a large scene is too coarse to show ships, so their thumbnails are drawn over it. */
function drawThumbnails(visibleDetections) {
  const isLarge = ({ radius, thumbnail }) => thumbnail && radius * viewport.zoom > MIN_THUMBNAIL_RADIUS_PIXELS;
  const largeDetections = visibleDetections.filter(isLarge);
  if (largeDetections.length > MAX_MAP_THUMBNAILS) return;
  for (const { center, thumbnail } of largeDetections) {
    const [x, y] = viewToScreen(center);
    const [a, b, c, d, e, f] = thumbnail.matrix.map((value) => value * viewport.zoom);
    drawImage(thumbnail, [a, b, c, d, x + e, y + f]);
  }
}

/** Draws the tracks of the vessels among `items`. */
function drawTracks(items) {
  for (const { scene, row } of items) {
    const track = row.mmsi && scene.tracks.find(({ mmsi }) => mmsi === row.mmsi);
    if (!track || isSmallScene(scene)) continue;
    tracePath(track.points.map(viewToScreen), false);
    const color = track.matched ? STATUS_STYLES.matched.color : UNDETECTED_COLOR;
    strokePath(color, row === state.selection?.row ? 2.5 : 1.5, [5, 3]);
  }
}

function drawDetection(detection, isCrowded) {
  const [x, y] = viewToScreen(detection.center);
  if (isCrowded || isDrawnAsDot(detection)) {
    const size = isCrowded ? 2 : 5;
    context.fillStyle = getColor(detection);
    context.fillRect(x - size / 2, y - size / 2, size, size);
  } else {
    tracePath(detection.corners.map(([dx, dy]) => [x + dx * viewport.zoom, y + dy * viewport.zoom]));
    const { decision } = detection;
    strokePath(getColor(detection), decision === "accepted" ? 3 : 1.5, decision === "rejected" ? [3, 3] : []);
  }
}

function drawShips(activeScene) {
  const { ships, undetected } = state.filtered;
  const isActive = ({ scene }) => !activeScene || scene === activeScene;
  const visibleDetections = getVisibleItems(ships);
  drawThumbnails(visibleDetections.filter(isActive));
  if (viewport.view === "map") drawTracks([...ships, ...undetected].filter(isActive));
  for (const detection of visibleDetections) {
    context.globalAlpha = isActive(detection) ? 1 : INACTIVE_OPACITY;
    drawDetection(detection, visibleDetections.length > MAX_MAP_OUTLINES);
  }
  context.globalAlpha = 1;
  for (const { center } of getVisibleItems(undetected.filter(isActive))) {
    const [x, y] = viewToScreen(center);
    tracePath([[x - 7, y], [x, y - 7], [x + 7, y], [x, y + 7]]);
    strokePath(UNDETECTED_COLOR, 2);
  }
  if (state.selection?.scene.view === viewport.view) {
    const { center, radius } = state.selection;
    context.beginPath();
    context.arc(...viewToScreen(center), 1.4 * radius * viewport.zoom + 8, 0, 2 * Math.PI);
    strokePath("#0008", 4);
    strokePath("white", 2);
  }
}
