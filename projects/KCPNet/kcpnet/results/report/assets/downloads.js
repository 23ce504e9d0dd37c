// The CSV and GeoJSON downloads, which data/formats/review.py reads as labels.

const MAX_LABELED_MARGIN_PIXELS = 256; // Half of a training chip.
const FORMULA_PATTERN = /^[=+\-@\t\r]/; // Must match utils/tables.py.
const DOWNLOAD_COLUMNS = ["review", "labeled_margin_px", ...run.columns];

const getScopeDetections = (scope) =>
  scope === "reviewed" ? sortedDetections.filter(({ decision }) => decision) : state.filtered.ships;

/**
 * Returns the pixels around a detection's box in which the download labels every detection, or null for the whole
 * scene. It is negative if one of `unlabeledBoxes` overlaps the box.
 */
function computeLabeledMargin({ row: { x0, y0, x1, y1 }, maxMargin }, unlabeledBoxes) {
  if (!unlabeledBoxes.length && maxMargin === undefined) return null;
  let margin = Math.min(maxMargin ?? Infinity, MAX_LABELED_MARGIN_PIXELS);
  for (let index = 0; index < unlabeledBoxes.length; index += 4) {
    const gapX = Math.max(unlabeledBoxes[index] - x1, x0 - unlabeledBoxes[index + 2]);
    if (gapX >= margin) continue;
    margin = Math.min(margin, Math.max(gapX, unlabeledBoxes[index + 1] - y1, y0 - unlabeledBoxes[index + 3]));
  }
  return Math.floor(margin);
}

/** Returns one object with the keys `DOWNLOAD_COLUMNS` for each detection. */
function buildDownloadRows(includedDetections) {
  const included = new Set(includedDetections);
  const isLabeled = (detection) =>
    detection.decision === "rejected" ||
    (included.has(detection) && (detection.decision || !detection.row.infrastructure));
  const unlabeledBoxesByScene = new Map();
  for (const scene of getDistinct(includedDetections.map(({ scene }) => scene))) {
    const rows = scene.detections.filter((detection) => !isLabeled(detection)).map(({ row }) => row);
    const coordinates = rows.concat(scene.omitted_boxes ?? []).flatMap(({ x0, y0, x1, y1 }) => [x0, y0, x1, y1]);
    unlabeledBoxesByScene.set(scene, Float64Array.from(coordinates));
  }
  return includedDetections.map((detection) => {
    const values = {
      ...detection.row,
      image: detection.scene.image,
      review: detection.decision ?? "unreviewed",
      labeled_margin_px: computeLabeledMargin(detection, unlabeledBoxesByScene.get(detection.scene)),
    };
    return Object.fromEntries(DOWNLOAD_COLUMNS.map((name) => [name, values[name] ?? null]));
  });
}

function formatCsvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const text = FORMULA_PATTERN.test(value) ? `'${value}` : value;
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** The byte order mark makes Excel read the file as UTF-8. */
function formatCsv(includedDetections) {
  const rows = [DOWNLOAD_COLUMNS, ...buildDownloadRows(includedDetections).map(Object.values)];
  return `\ufeff${rows.map((cells) => `${cells.map(formatCsvCell).join(",")}\r\n`).join("")}`;
}

/** Returns the outline; or the center if the outline is only estimated or crosses the antimeridian; or null. */
function buildGeometry({ scene, row, center: [x, y], corners, thumbnail }) {
  if (row.longitude === undefined) return null;
  const point = { type: "Point", coordinates: [row.longitude, row.latitude] };
  if (scene.view !== "map" || !thumbnail) return point;
  const centerX = x - Math.round(x / EQUATOR_LENGTH_METERS) * EQUATOR_LENGTH_METERS;
  const ring = corners.map(([dx, dy]) => viewToLonLat([centerX + dx, y + dy]).map((angle) => Number(angle.toFixed(7))));
  if (ring.some(([longitude]) => Math.abs(longitude) > 180)) return point;
  const [[x0, y0], [x1, y1]] = corners;
  if (x0 * y1 > y0 * x1) ring.reverse(); // RFC 7946 requires a counterclockwise ring, and the view's y points down.
  return { type: "Polygon", coordinates: [[...ring, ring[0]]] };
}

function formatGeoJson(includedDetections) {
  const features = buildDownloadRows(includedDetections).map((properties, index) => {
    return { type: "Feature", properties, geometry: buildGeometry(includedDetections[index]) };
  });
  return JSON.stringify({ type: "FeatureCollection", features });
}

function downloadDetections({ scope, format }) {
  const text = (format === "csv" ? formatCsv : formatGeoJson)(getScopeDetections(scope));
  const href = URL.createObjectURL(new Blob([text], { type: format === "csv" ? "text/csv" : "application/geo+json" }));
  createElement("a", { href, download: `${run.name}.${scope}.${format}` }).click();
}

/** Returns the [detection, decision] pairs of a GeoJSON download. Throws if `text` is not one. */
function parseDecisions(text) {
  const decisions = new Map(JSON.parse(text).features.map(({ properties }) => [properties.id, properties.review]));
  return detections
    .map((detection) => [detection, decisions.get(detection.row.id)])
    .filter(([, decision]) => decision === "accepted" || decision === "rejected");
}
