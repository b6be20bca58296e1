// Decoding of the report's tables, loading of the data scripts that only some views need, and generic helpers.

/** @typedef {Record<string, unknown[] | {values: string[], indices: number[]}>} EncodedTable Written by columns.py. */

/** @type {Map<string, unknown>} By URL. Undefined while the script is loading. */
const loadedData = new Map();

/**
 * Convert a column-oriented table to rows. A null string is empty, and a boolean is 0 or 1.
 * @param {EncodedTable} table
 */
function decodeTable(table) {
  const columns = Object.entries(table).map(([name, column]) => ({
    name,
    values: column.indices ? column.indices.map((index) => column.values[index]) : column,
  }));
  return columns[0].values.map((_, rowIndex) => {
    const row = {};
    for (const { name, values } of columns) {
      row[name] = values[rowIndex];
    }
    return row;
  });
}

/**
 * Receive the value of the running data script. Each data script other than the first calls this.
 * @param {unknown} value
 */
function registerData(value) {
  document.currentScript.dispatchEvent(new CustomEvent("data", { detail: value }));
}

/**
 * Return the decoded value of a data script. If it is not loaded yet, return undefined and render again when it is.
 * @template T
 * @param {string} url
 * @param {(value: any) => T} decode
 * @returns {T | undefined}
 */
function requestData(url, decode) {
  if (!loadedData.has(url)) {
    loadedData.set(url, undefined);
    const script = createElement("script", { src: url });
    script.addEventListener("data", (event) => {
      loadedData.set(url, decode(event.detail));
      requestRender();
    });
    script.addEventListener("error", () => {
      getElement("load-error").hidden = false;
    });
    document.body.append(script);
  }
  return loadedData.get(url);
}

/**
 * @param {number} value
 * @param {number} min
 * @param {number} max
 */
function clampValue(value, min, max) {
  return Math.max(min, Math.min(value, max));
}

/**
 * Wrap a function so that it is not called again while its arguments stay the same.
 * @template {Function} F
 * @param {F} compute
 * @returns {F}
 */
function memoizeLast(compute) {
  let lastArguments;
  let lastResult;
  return (...currentArguments) => {
    if (!lastArguments?.every((value, index) => value === currentArguments[index])) {
      lastResult = compute(...currentArguments);
      lastArguments = currentArguments;
    }
    return lastResult;
  };
}
