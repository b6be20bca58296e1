// The summary tiles above a list, and the counts of structures and planes that they show.

// The wording of stored reasons is fixed, in assessment.py.
const STRUCTURE_REASON_PATTERN = /^(.+) (not seen|not clear|in an unusual place)$/;
const INSTANCE_COUNT_SUFFIX = / \(×\d+\)$/;
const MAX_LISTED_TIES = 3;

/**
 * Return what a verdict says of each structure that it names.
 * @param {string} reason
 * @param {string[]} [missingNames] The `missing` column, which a reason need not list.
 * @returns {Map<string, string>} From display name to "not seen", "not clear" or "in an unusual place".
 */
function parseStructureStates(reason, missingNames = []) {
  const matches = reason.split("; ").map((text) => STRUCTURE_REASON_PATTERN.exec(text));
  const entries = [
    ...matches.filter(Boolean).map((match) => match.slice(1)),
    ...missingNames.map((name) => [name, "not seen"]),
  ];
  return new Map(entries.map(([name, state]) => [name.replace(INSTANCE_COUNT_SUFFIX, ""), state]));
}

/**
 * Return the display names of the structures that are not seen or not clear.
 * @param {Map<string, string>} structureStates
 */
function listDeficientStructures(structureStates) {
  return [...structureStates].filter(([, state]) => state.startsWith("not ")).map(([name]) => name);
}

/**
 * @template Row
 * @param {Row[]} rows
 * @param {(row: Row) => string[]} getValues
 * @returns {Map<string, number>}
 */
function countValues(rows, getValues) {
  const counts = new Map();
  for (const row of rows) {
    for (const value of getValues(row)) {
      counts.set(value, (counts.get(value) ?? 0) + 1);
    }
  }
  return counts;
}

/**
 * Return every value that has the highest count, in alphabetical order.
 * @param {Map<string, number>} counts
 * @returns {{values: string[], count: number}}
 */
function findMostFrequent(counts) {
  const count = Math.max(0, ...counts.values());
  return { values: [...counts.keys()].filter((value) => counts.get(value) === count).sort(compareTexts), count };
}

/**
 * @param {string} className
 * @param {string} value
 * @param {string} caption
 */
function createTile(className, value, caption) {
  const children = [createElement("b", {}, value), createElement("span", {}, caption)];
  return createElement("div", { class: `tile ${className}` }, ...children);
}

/**
 * @param {Map<string, number>} counts
 * @param {string} caption
 * @param {string} noun What is counted.
 */
function createMostFrequentTile(counts, caption, noun) {
  const { values, count } = findMostFrequent(counts);
  if (!count) return createTile("text", "None", caption);
  const unlistedCount = values.length - MAX_LISTED_TIES;
  const names = values.slice(0, MAX_LISTED_TIES).join(", ") + (unlistedCount > 0 ? ` and ${unlistedCount} more` : "");
  const tile = createTile("text", names, `${caption}: ${formatCount(count, noun)}${values.length > 1 ? " each" : ""}`);
  tile.title = values.join(", ");
  return tile;
}
