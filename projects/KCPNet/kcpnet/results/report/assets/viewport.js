// The visible part of the map, and the primitives that draw on it.

const MIN_ZOOM = 5e-6; // The whole Earth fits on a phone.
const MAX_ZOOM = 1e3;
const LABEL_HEIGHT_PIXELS = 18;

const canvas = getElement("map");
const context = canvas.getContext("2d");
// `x` and `y` are the center in view coordinates, and `zoom` is in screen pixels per view unit.
const viewport = { view: "map", x: 0, y: 0, zoom: 1, width: 0, height: 0 };
let drawnLabels = []; // The labels of the current frame, as {text, bounds}.

const viewToScreen = ([x, y]) => [
  (x - viewport.x) * viewport.zoom + viewport.width / 2,
  (y - viewport.y) * viewport.zoom + viewport.height / 2,
];
const screenToView = ([x, y]) => [
  (x - viewport.width / 2) / viewport.zoom + viewport.x,
  (y - viewport.height / 2) / viewport.zoom + viewport.y,
];
const boundsToScreen = ([x0, y0, x1, y1]) => [...viewToScreen([x0, y0]), ...viewToScreen([x1, y1])];
const hasOverlap = (a, b) => a[0] <= b[2] && b[0] <= a[2] && a[1] <= b[3] && b[1] <= a[3];
const isOnScreen = (bounds) => hasOverlap(bounds, [0, 0, viewport.width, viewport.height]);
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** Shows `bounds` with at least `padding` screen pixels on each side. */
function zoomToBounds(view, [x0, y0, x1, y1], padding = 24) {
  const zoom = Math.min((viewport.width - 2 * padding) / (x1 - x0), (viewport.height - 2 * padding) / (y1 - y0));
  Object.assign(viewport, { view, x: (x0 + x1) / 2, y: (y0 + y1) / 2, zoom: clamp(zoom, MIN_ZOOM, MAX_ZOOM) });
  scheduleMapDraw();
}

/** Multiplies the zoom by `factor`, and moves what was at the screen point `anchor` to `target`. */
function zoomBy(factor, anchor = [viewport.width / 2, viewport.height / 2], target = anchor) {
  const [oldX, oldY] = screenToView(anchor);
  viewport.zoom = clamp(viewport.zoom * factor, MIN_ZOOM, MAX_ZOOM);
  const [newX, newY] = screenToView(target);
  viewport.x += oldX - newX;
  viewport.y += oldY - newY;
  scheduleMapDraw();
}

/** Draws the image at `source.url` on the unit square under an affine `matrix`. The first call starts decoding it. */
function drawImage(source, matrix) {
  source.image ??= Object.assign(new Image(), { onload: scheduleMapDraw, src: source.url });
  if (!source.image.naturalWidth) return;
  context.save();
  context.transform(...matrix);
  context.drawImage(source.image, 0, 0, 1, 1);
  context.restore();
}

function tracePath(points, isClosed = true) {
  context.beginPath();
  for (const [x, y] of points) context.lineTo(x, y);
  if (isClosed) context.closePath();
}

function strokePath(color, lineWidth, dashes = []) {
  Object.assign(context, { strokeStyle: color, lineWidth });
  context.setLineDash(dashes);
  context.stroke();
}

/** Draws text on a plate whose top center is near (x, y), unless that would cover an earlier label. */
function drawLabel(text, x, y, background = "#ffffffe0") {
  const width = context.measureText(text).width + 10;
  const left = clamp(x - width / 2, 0, viewport.width - width);
  const bounds = [left, y, left + width, y + LABEL_HEIGHT_PIXELS];
  if (!isOnScreen([x, y, x, y]) || drawnLabels.some((label) => hasOverlap(label.bounds, bounds))) return;
  drawnLabels.push({ text, bounds });
  context.fillStyle = background;
  context.beginPath();
  context.roundRect(left, y, width, LABEL_HEIGHT_PIXELS, 4);
  context.fill();
  context.fillStyle = "#17232e";
  context.fillText(text, left + 5, y + 13);
}
