// The filter controls and the sort order, from which `state.filtered` is computed.

const ZONE_SEPARATOR = "; "; // Must match survey/zones.py.
const REVIEW_FILTERS = {
  unreviewed: (decision) => !decision,
  accepted: (decision) => decision === "accepted",
  rejected: (decision) => decision === "rejected",
  "not rejected": (decision) => decision !== "rejected",
};
const SORT_KEYS = {
  Score: ({ row }) => row.score,
  Length: ({ lengths }) => lengths[getValue("length-unit")],
  Beam: ({ row }) => row.beam_m,
  Heading: ({ row }) => row.bow_heading_deg ?? row.heading_deg,
  Latitude: ({ row }) => row.latitude,
  Longitude: ({ row }) => row.longitude,
  Time: ({ scene }) => scene.time,
  Scene: ({ scene }) => scene.name,
  Class: ({ row }) => row.class,
};

const getValue = (id) => getElement(id).value;
const getFilterScene = () => scenes[getValue("scene")]; // Undefined for the option "all".
let sortedDetections = detections;

/** Adds [label, value] options to a filter, and hides it if it has fewer than `minCount`. */
function addOptions(id, options, minCount) {
  for (const [label, value] of options) getElement(id).add(new Option(label, value));
  getElement(id).closest("label").hidden = options.length < minCount;
}

function setUpFilters() {
  const toOptions = (names) => names.map((name) => [name, name]);
  const statuses = Object.entries(STATUS_STYLES).map(([status, { label }]) => [label, status]);
  addOptions("scene", scenes.map(({ name }, index) => [name, index]), 2);
  addOptions("zone", toOptions(zones.map(({ name }) => name)), 1);
  addOptions("status", detections.some(({ status }) => status) ? statuses : [], 1);
  addOptions("class", toOptions(getDistinct(detections.map(({ row }) => row.class)).sort()), 2);
  addOptions("review", toOptions(Object.keys(REVIEW_FILTERS)), 1);
  const units = getDistinct(detections.map(({ lengths }) => (lengths.m === undefined ? "px" : "m"))).sort();
  addOptions("length-unit", toOptions(units), 1);
  getElement("length-unit").disabled = units.length < 2;

  const dates = getDistinct(scenes.map(({ date }) => date)).sort();
  for (const id of ["first-date", "last-date"]) {
    Object.assign(getElement(id), { min: dates[0] ?? "", max: dates.at(-1) ?? "" });
    getElement(id).closest("label").hidden = dates.length < 2;
  }
  for (const id of ["review", "min-score"]) getElement(id).closest("label").hidden = !detections.length;
  getElement("filters").hidden = getElement("toggle-filters").hidden = !detections.length && scenes.length < 2;

  for (const [name, getKey] of Object.entries(SORT_KEYS)) {
    if (name !== "Score" && getDistinct(detections.map(getKey)).length < 2) continue;
    getElement("sort").append(new Option(`${name} ↓`, `${name},-1`), new Option(`${name} ↑`, `${name},1`));
  }
}

/** Sorts by the selected key. Missing values come last in both directions. */
function sortDetections() {
  const [name, direction] = getValue("sort").split(",");
  sortedDetections = detections
    .map((detection) => [SORT_KEYS[name](detection), detection])
    .sort(([a], [b]) => (a === undefined) - (b === undefined) || direction * ((a > b) - (a < b)))
    .map(([, detection]) => detection);
}

/** Returns whether a point is inside `rings`, by the even-odd rule. */
function isInsideRings([x, y], rings) {
  const crossesRay = ([x0, y0], [x1, y1]) => y0 > y !== y1 > y && x < x0 + ((y - y0) * (x1 - x0)) / (y1 - y0);
  const crossings = rings.flatMap((ring) => ring.slice(1).filter((point, index) => crossesRay(ring[index], point)));
  return crossings.length % 2 === 1;
}

/** Updates `state.filtered` and each scene's `shipCount`, and clears a selection that no longer passes. */
function applyFilters() {
  const [firstDate, lastDate, zone, status, className, review, minScore, minLength, unit] = [
    "first-date", "last-date", "zone", "status", "class", "review", "min-score", "min-length", "length-unit",
  ].map(getValue);
  const filterScene = getFilterScene();
  const isInDates = ({ date }) => (!firstDate || date >= firstDate) && (!lastDate || date <= lastDate);
  for (const scene of scenes) {
    Object.assign(scene, { isShown: isInDates(scene) && (!filterScene || scene === filterScene), shipCount: 0 });
  }
  const delimitZones = (names) => ZONE_SEPARATOR + names + ZONE_SEPARATOR;
  const ships = sortedDetections.filter(
    (detection) =>
      detection.scene.isShown &&
      (!zone || delimitZones(detection.row.zone ?? "").includes(delimitZones(zone))) &&
      (!status || detection.status === status || (status === "infrastructure" && detection.row.infrastructure)) &&
      (!className || detection.row.class === className) &&
      (!review || REVIEW_FILTERS[review](detection.decision)) &&
      detection.score >= Number(minScore) &&
      (!Number(minLength) || detection.lengths[unit] >= Number(minLength)),
  );
  for (const detection of ships) detection.scene.shipCount += isCountedShip(detection);
  const zoneRings = zones.find(({ name }) => name === zone)?.rings;
  const undetected = scenes
    .flatMap((scene) => (scene.isShown && !status ? scene.undetected : []))
    .filter(({ center }) => !zoneRings || isInsideRings(center, zoneRings));
  // The inputs without a search come first, so that a long list does not hide them.
  state.filtered = { ships, undetected, scenes: scenes.filter(isInDates).sort((a, b) => a.isSearched - b.isSearched) };
  if (!ships.includes(state.selection) && !undetected.includes(state.selection)) state.selection = null;
}
