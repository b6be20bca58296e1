// The page's state. The URL fragment is its only store, so reload, Back and a copied link agree with the controls.

/**
 * Parameters by name. An absent one has its default.
 * @typedef {Record<string, string>} State `view`; a filter control's name; `sort` and `imageSort`, a column that a
 *   minus sign reverses; `exam`, a study UID; `image`, a frame id; `focus`, the plane that an exam opens on.
 */

const RENDER_EVENT = "sonofleet-render";

/** @returns {State} */
function readUrlState() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/**
 * Return the URL of the current state with `changes`. An empty value removes its parameter.
 * @param {State} changes
 */
function buildUrl(changes) {
  const entries = Object.entries({ ...readUrlState(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

/**
 * Change the state, and render it.
 * @param {State} changes
 * @param {{replace?: boolean}} [options] With `replace`, Back skips the current state.
 */
function updateState(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", buildUrl(changes));
  requestRender();
}

function requestRender() {
  dispatchEvent(new Event(RENDER_EVENT));
}

/**
 * @param {State} changes
 * @param {...(Node | string)} children
 */
function createStateLink(changes, ...children) {
  return createElement("a", { href: buildUrl(changes) }, ...children);
}
