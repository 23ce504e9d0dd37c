// The graticule and the scale bar.

const GRID_SPACING_PIXELS = 300; // At most.
const SCALE_BAR_PIXELS = 100; // At most.

/** Returns the largest value of the form 1, 2 or 5 times a power of ten that does not exceed `value`. */
function floorToNiceNumber(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([5, 2].find((factor) => factor * power <= value) ?? 1);
}

/** Returns the {angle, label} of the grid lines from `min` to `max` degrees, which are `screenSize` pixels apart. */
function listGridLines(min, max, screenSize, hemispheres) {
  const step = Math.min(floorToNiceNumber(((max - min) * GRID_SPACING_PIXELS) / screenSize), 30);
  const decimals = Math.max(-Math.floor(Math.log10(step)), 0);
  const lines = [];
  for (let angle = Math.ceil(min / step) * step; step > 1e-9 && angle < max; angle += step) {
    const wrapped = angle - 360 * Math.round(angle / 360);
    lines.push({ angle, label: `${Math.abs(wrapped).toFixed(decimals)}°${hemispheres[wrapped < 0 ? 1 : 0]}` });
  }
  return lines;
}

function drawGraticule() {
  const { width, height } = viewport;
  const [west, north] = viewToLonLat(screenToView([0, 0]));
  const [east, south] = viewToLonLat(screenToView([width, height]));
  const drawLine = (points, label, x, y) => {
    tracePath(points, false);
    strokePath("#7f9db340", 1);
    drawLabel(label, x, y, "#dceaf4c0");
  };
  for (const { angle, label } of listGridLines(west, east, width, "EW")) {
    const [x] = viewToScreen(lonLatToView([angle, 0]));
    drawLine([[x, 0], [x, height]], label, x, 2);
  }
  for (const { angle, label } of listGridLines(Math.max(south, -85), Math.min(north, 85), height, "NS")) {
    const [, y] = viewToScreen(lonLatToView([0, angle]));
    drawLine([[0, y], [width, y]], label, 0, y - LABEL_HEIGHT_PIXELS / 2);
  }
}

/** Draws the scale of the map, or on the sheet that of `scene`. */
function drawScaleBar(scene) {
  if (viewport.view === "sheet" && !scene) return;
  const isMap = viewport.view === "map";
  const pixelsPerUnit = viewport.zoom * (isMap ? Math.cosh(viewport.y / EARTH_RADIUS_METERS) : scene.scale);
  const length = floorToNiceNumber(SCALE_BAR_PIXELS / pixelsPerUnit);
  const metricLabel = length < 1000 ? `${length} m` : `${length / 1000} km`;
  const [right, y] = [12 + length * pixelsPerUnit, viewport.height - 12];
  tracePath([[12, y], [right, y]], false);
  strokePath("white", 6);
  strokePath("#17232e", 3);
  drawLabel(!isMap && scene.unit === "px" ? `${length} px` : metricLabel, (12 + right) / 2, y - 24);
}
