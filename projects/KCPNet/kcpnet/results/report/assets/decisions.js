// The decisions of the review ("accepted" or "rejected"), their undo history, and their copy in localStorage.

const undoStack = []; // Each entry is a list of [detection, its previous decision].
let isStorageWorking = true;

/**
 * Returns the key of a scene's decisions. Local files can share one localStorage, and an `id` is unique only in its
 * output directory, so the key has the page's directory. It lacks the run's name, which changes as scenes are added.
 */
function getStorageKey({ image, model }) {
  return JSON.stringify(["kcpnet-review", location.pathname.replace(/[^/]*$/, ""), image, model]);
}

const readStoredDecisions = (scene) => JSON.parse(localStorage.getItem(getStorageKey(scene))) ?? {};

function loadDecisions() {
  try {
    for (const scene of scenes.filter((scene) => scene.detections.length)) {
      const stored = readStoredDecisions(scene);
      for (const detection of scene.detections) detection.decision = stored[detection.row.id];
    }
  } catch {
    isStorageWorking = false;
  }
}

/** Applies [detection, decision] pairs. Stored decisions of detections that this page does not have are kept. */
function applyDecisions(changes) {
  for (const [detection, decision] of changes) detection.decision = decision;
  try {
    const storedByScene = new Map();
    for (const [{ scene, row }, decision] of changes) {
      if (!storedByScene.has(scene)) storedByScene.set(scene, readStoredDecisions(scene));
      storedByScene.get(scene)[row.id] = decision;
    }
    for (const [scene, stored] of storedByScene) localStorage.setItem(getStorageKey(scene), JSON.stringify(stored));
  } catch {
    isStorageWorking = false;
  }
}

function recordDecisions(changes) {
  undoStack.push(changes.map(([detection]) => [detection, detection.decision]));
  applyDecisions(changes);
}

/** Reverts the last `recordDecisions`, and returns its first detection. */
function undoDecisions() {
  const changes = undoStack.pop() ?? [];
  applyDecisions(changes);
  return changes[0]?.[0];
}
