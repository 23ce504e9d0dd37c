// The list's row for a detection, an undetected vessel and a scene.

const hasSeveralClasses = getDistinct(detections.map(({ row }) => row.class)).length > 1;

const formatMeters = (value, prefix = "") => value !== undefined && `${prefix}${Math.round(value)} m`;
const formatPosition = ({ latitude, longitude }) =>
  longitude !== undefined && `${latitude.toFixed(5)}, ${longitude.toFixed(5)}`;
const formatSceneOrigin = ({ name, time }) => joinParts(formatTime(time), scenes.length > 1 && name);

function createBadge(text, color) {
  return createElement("span", { className: "badge", style: `background: ${color}` }, text);
}

/** Each line is a string, or a list of strings and elements. Its tooltip shows what does not fit. */
function createLines(...lines) {
  const paragraphs = lines.map((line) => createElement("p", {}, ...[line].flat()));
  for (const paragraph of paragraphs) paragraph.title = paragraph.textContent;
  return createElement("div", { className: "lines" }, ...paragraphs);
}

function createThumbnail(detection) {
  const { thumbnail, corners, radius } = detection;
  const [a, b, c, d] = thumbnail?.matrix ?? [0, 0, 0, 0];
  const halfSize = Math.max(1.3 * radius, 0.3 * Math.hypot(a, b), 0.3 * Math.hypot(c, d));
  const geometry = { width: 1, height: 1, preserveAspectRatio: "none", transform: `matrix(${thumbnail?.matrix})` };
  return createSvgElement(
    "svg",
    { viewBox: [-halfSize, -halfSize, 2 * halfSize, 2 * halfSize].join(" ") },
    thumbnail && createSvgElement("image", { href: thumbnail.url, ...geometry }),
    createSvgElement("polygon", { points: corners.join(" "), stroke: getColor(detection) }),
  );
}

/** A click on the button of the current decision clears it. */
function createDecisionButton(detection, decision, verb, symbol) {
  const isPressed = detection.decision === decision;
  const onclick = (event) => {
    event.stopPropagation();
    recordDecisions([[detection, isPressed ? undefined : decision]]);
    refreshPage();
  };
  const properties = { className: verb, title: verb, ariaLabel: verb, ariaPressed: isPressed, onclick };
  return createElement("button", properties, symbol);
}

function createShipRow(detection) {
  const { row, lengths, status } = detection;
  const beam = row.beam_m === undefined ? "" : ` × ${Math.round(row.beam_m)}`;
  const heading = row.bow_heading_deg ?? row.heading_deg;
  const size = lengths.m === undefined ? `${lengths.px} px` : `${lengths.m}${beam} m`;
  const lines = createLines(
    joinParts(detection.score.toFixed(2), size, heading !== undefined && `${Math.round(heading)}°`),
    [
      status && createBadge(STATUS_STYLES[status]?.label ?? status, getColor({ status })),
      row.duplicate_of && createBadge("duplicate", "#dde3e8"),
      joinParts(row.ais_name, row.infrastructure?.replaceAll("_", " "), hasSeveralClasses && row.class),
    ],
    joinParts(row.mmsi && `MMSI ${row.mmsi}`, row.ais_type, formatMeters(row.ais_length_m)),
    joinParts(formatPosition(row), row.zone),
    formatSceneOrigin(detection.scene),
  );
  const buttons = createElement(
    "div",
    { className: "decisions" },
    createDecisionButton(detection, "accepted", "accept", "✓"),
    createDecisionButton(detection, "rejected", "reject", "✕"),
  );
  const properties = { className: `row ${detection.decision ?? ""}`, onclick: () => selectItem(detection, true) };
  return createElement("div", properties, createThumbnail(detection), lines, buttons);
}

function createUndetectedRow(vessel) {
  const { row } = vessel;
  const lines = createLines(
    row.ais_name ?? `MMSI ${row.mmsi}`,
    [createBadge("undetected", UNDETECTED_COLOR), joinParts(`MMSI ${row.mmsi}`, row.ais_type)],
    joinParts(formatMeters(row.ais_length_m), row.speed_kn !== undefined && `${row.speed_kn} kn`, formatPosition(row)),
    formatSceneOrigin(vessel.scene),
  );
  return createElement("div", { className: "row", onclick: () => selectItem(vessel, true) }, lines);
}

function createSceneRow(scene) {
  const { status, searched_km2: area, cloud_fraction: cloudFraction } = scene;
  const cloudPercent = Math.round(100 * cloudFraction);
  const shipCount = scene.isSearched && scene.isShown && formatCount(scene.shipCount, "ship");
  const lines = createLines(
    scene.name,
    [
      status !== "ok" && createBadge(status, status === "failed" ? "#ffb4ab" : "#ffe08a"),
      joinParts(scene.isSearched ? shipCount : "not searched", formatTime(scene.time)),
    ],
    joinParts(area && `${formatNumber(Number(area.toPrecision(3)))} km²`, cloudPercent && `${cloudPercent}% cloud`),
    formatModel(scene),
    scene.message ?? scene.ais?.warning,
  );
  const image = scene.overview && createElement("img", { src: scene.overview.url, alt: "" });
  return createElement("div", { className: "row", onclick: () => toggleScene(scene) }, image, lines);
}
