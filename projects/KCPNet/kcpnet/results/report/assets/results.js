// The embedded data, which page_data.py documents, and the state of the page.
// There are two views: "map", in Web Mercator meters, and "sheet", a grid of the scenes that have no georeference.

const EARTH_RADIUS_METERS = 6378137;
const EQUATOR_LENGTH_METERS = 2 * Math.PI * EARTH_RADIUS_METERS;
const SHEET_CELL_SIZE = 1000; // View units.
const SHEET_SCENE_SIZE = 920;

const run = JSON.parse(getElement("results").textContent);
const scenes = run.scenes;
const referenceX = scenes.find((scene) => scene.unit === "map")?.footprint[0][0] ?? 0;

/** Returns the multiple of 360° that brings `x` nearest to the first scene, so that the antimeridian is no gap. */
const getWrapOffset = (x) => Math.round((referenceX - x) / EQUATOR_LENGTH_METERS) * EQUATOR_LENGTH_METERS;
const toDegrees = (radians) => (radians * 180) / Math.PI;
const viewToLonLat = ([x, y]) => [
  toDegrees(x / EARTH_RADIUS_METERS),
  toDegrees(Math.atan(Math.sinh(-y / EARTH_RADIUS_METERS))),
];
const lonLatToView = ([longitude, latitude]) => [
  (longitude * EQUATOR_LENGTH_METERS) / 360,
  -EARTH_RADIUS_METERS * Math.asinh(Math.tan((latitude * Math.PI) / 180)),
];

function projectPoint(lonLat) {
  const [x, y] = lonLatToView(lonLat);
  return [x + getWrapOffset(x), y];
}

/** Projects a ring that is cut at the antimeridian, and moves it as a whole. */
function projectRing(ring) {
  const points = ring.map(lonLatToView);
  const [x0, , x1] = computeBounds(points);
  return points.map(([x, y]) => [x + getWrapOffset((x0 + x1) / 2), y]);
}

function toPoints(coordinates) {
  return coordinates.flatMap((x, index) => (index % 2 ? [] : [[x, coordinates[index + 1]]]));
}

/** Returns [x0, y0, x1, y1]. */
function computeBounds(points) {
  const extend = ([x0, y0, x1, y1], [x, y]) => [Math.min(x0, x), Math.min(y0, y), Math.max(x1, x), Math.max(y1, y)];
  return points.reduce(extend, [Infinity, Infinity, -Infinity, -Infinity]);
}

/** Sets the `view` of each scene that has a result, and the `scale` and `toView` that convert its coordinates. */
function layOutScenes() {
  const sheetScenes = scenes.filter(({ unit }) => unit && unit !== "map");
  const columnCount = Math.ceil(Math.sqrt(sheetScenes.length));
  const setTransform = (scene, view, scale, offsetX, offsetY) => {
    Object.assign(scene, { view, scale, toView: ([x, y]) => [x * scale + offsetX, y * scale + offsetY] });
    scene.footprint = scene.footprint.map(scene.toView);
    scene.bounds = computeBounds(scene.footprint);
  };
  sheetScenes.forEach((scene, index) => {
    const scale = SHEET_SCENE_SIZE / Math.max(...scene.footprint.flat());
    const [column, row] = [index % columnCount, Math.floor(index / columnCount)];
    setTransform(scene, "sheet", scale, column * SHEET_CELL_SIZE, row * SHEET_CELL_SIZE);
  });
  for (const scene of scenes) {
    if (scene.unit === "map") setTransform(scene, "map", 1, getWrapOffset(scene.footprint[0][0]), 0);
  }
}

function loadDetection({ scene: sceneIndex, row, at, outline, crop, frame, max_margin: maxMargin }) {
  const scene = scenes[sceneIndex];
  const corners = toPoints(outline.map((value) => value * scene.scale));
  const detection = {
    scene,
    row,
    maxMargin,
    corners,
    center: scene.toView(at),
    radius: Math.max(...corners.map((corner) => Math.hypot(...corner))),
    thumbnail: crop && { url: crop, matrix: frame.map((value) => value * scene.scale) },
    status: row.ais_status ?? (row.infrastructure && "infrastructure"),
    // Rounded as they are displayed, so that a filter never hides a row that shows its limit.
    score: Number(row.score.toFixed(2)),
    lengths: {
      m: row.length_m === undefined ? undefined : Math.round(row.length_m),
      px: Math.round(row.hull_length ?? Math.max(row.x1 - row.x0, row.y1 - row.y0)),
    },
  };
  scene.detections.push(detection);
  return detection;
}

layOutScenes();
for (const scene of scenes) {
  const ais = scene.view === "map" ? scene.ais : undefined;
  Object.assign(scene, {
    date: scene.time?.slice(0, 10),
    isSearched: scene.detection_count !== undefined,
    overview: scene.overview_url && { url: scene.overview_url },
    detections: [],
    tracks: (ais?.tracks ?? []).map((track) => ({ ...track, points: track.coordinates.map(projectPoint) })),
    undetected: (ais?.undetected ?? []).map((row) => {
      return { scene, row, center: projectPoint([row.longitude, row.latitude]), radius: (row.ais_length_m ?? 100) / 2 };
    }),
  });
}
const detections = run.ships.map(loadDetection);
const aoiRings = run.aoi.map(projectRing);
const zones = run.zones.map(({ name, rings }) => {
  const projectedRings = rings.map(projectRing);
  return { name, rings: projectedRings, bounds: computeBounds(projectedRings.flat()) };
});

const STATUS_STYLES = {
  dark: { label: "dark", color: "#ff8a65" },
  matched: { label: "AIS match", color: "#5fd4f4" },
  no_coverage: { label: "no AIS coverage", color: "#ffd60a" },
  infrastructure: { label: "infrastructure", color: "#c4b0ff" },
};
const DEFAULT_COLOR = "#ffd60a";
const REJECTED_COLOR = "#9aa5ae";
const UNDETECTED_COLOR = "#ff9ff3";

const getColor = ({ decision, status }) =>
  decision === "rejected" ? REJECTED_COLOR : (STATUS_STYLES[status]?.color ?? DEFAULT_COLOR);
const isCountedShip = ({ decision, row }) => decision !== "rejected" && !row.duplicate_of && !row.infrastructure;

const state = {
  filtered: { ships: [], undetected: [], scenes: [] }, // The items of each tab that pass the filters, in order.
  tab: "ships",
  selection: null, // A detection or an undetected vessel.
};
