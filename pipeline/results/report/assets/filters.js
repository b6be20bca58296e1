// The filter controls that the views share. A control applies only in the views that its `data-views` lists.

const CLEARED_SELECTION = { exam: "", image: "" };
const MONTH_PATTERN = /^\d{4}-(0[1-9]|1[0-2])$/;
const MONTH_LENGTH = "YYYY-MM".length;

/** @typedef {Record<string, string>} Filters The value of each control that applies, by its name. */

/** @param {string} name */
function getControl(name) {
  return getElement("filters").elements[name];
}

/** @param {string} date */
function getMonth(date) {
  return date.slice(0, MONTH_LENGTH);
}

/**
 * @param {string} name
 * @param {Iterable<string>} values
 * @param {(value: string) => string} [formatValue]
 */
function addOptions(name, values, formatValue = String) {
  for (const value of values) {
    getControl(name).add(new Option(formatValue(value), value));
  }
}

/**
 * Return the distinct, non-empty values in alphabetical order.
 * @param {string[]} values
 */
function listDistinct(values) {
  return [...new Set(values)].filter(Boolean).sort(compareTexts);
}

/**
 * Return the scanner ids, ordered by name. An object would list the ids that consist of digits first.
 * @param {Report} report
 */
function listScannerIds({ scannerNames }) {
  return Object.keys(scannerNames).sort((first, second) => compareTexts(scannerNames[first], scannerNames[second]));
}

/** @param {Report} report */
function mountFilters(report) {
  addOptions("period", report.months.toReversed(), formatMonth);
  addOptions("type", listDistinct(report.exams.map((exam) => exam.type)), capitalizeText);
  addOptions("missing", listRequiredPlanes(report, report.exams), formatPlane);
  addOptions("plane", report.planes, formatPlane);
  addOptions("structure", listStructureLabels(report));
  addOptions("operator", listDistinct(report.operators.map((operator) => operator || NOT_RECORDED)));
  addOptions("scanner", listScannerIds(report), (scannerId) => report.scannerNames[scannerId]);

  const form = getElement("filters");
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    const changes = { ...CLEARED_SELECTION, [target.name]: target.value };
    const isEditingText = target instanceof HTMLInputElement && Boolean(readUrlState()[target.name]);
    if (target.type === "date") changes.period = "range";
    if (target.name === "period" && target.value !== "range") Object.assign(changes, { from: "", to: "" });
    // Back undoes a whole search, not each keystroke.
    updateState(changes, { replace: isEditingText });
  });
  getElement("clear-filters").addEventListener("click", () => updateState(getClearedFilters()));
}

/** Return the state changes that reset every filter. */
function getClearedFilters() {
  const controls = [...getElement("filters").querySelectorAll("[name]")];
  return { ...Object.fromEntries(controls.map((control) => [control.name, ""])), ...CLEARED_SELECTION };
}

/**
 * @param {HTMLSelectElement | HTMLInputElement} control
 * @param {string} value
 */
function setControlValue(control, value) {
  const isUnlisted = control.options && ![...control.options].some((option) => option.value === value);
  // A link can name a sonographer or a month that this report lacks. It must not show everything instead.
  if (isUnlisted && control.name === "period" && MONTH_PATTERN.test(value)) {
    addOptions(control.name, [value], formatMonth);
  } else if (isUnlisted && "open" in control.dataset) {
    addOptions(control.name, [value]);
  }
  // Assigning the same value would reset a date that is partly typed.
  if (control.value !== value) control.value = value;
  if (control.selectedIndex === -1) control.selectedIndex = 0;
}

/**
 * Show the controls of `view` with the values of `state`, and return the values that they then have.
 * @param {string} view
 * @param {State} state
 * @param {string} defaultPeriod
 * @returns {Filters}
 */
function syncFilters(view, state, defaultPeriod) {
  const period = state.period || (state.from || state.to ? "range" : defaultPeriod);
  const values = period === "range" ? { ...state, period } : { ...state, period, from: "", to: "" };
  const filters = {};
  const descriptions = [];
  for (const label of getElement("filters").querySelectorAll("label")) {
    const { control } = label;
    setControlValue(control, values[control.name] ?? "");
    label.hidden = !label.dataset.views.split(" ").includes(view);
    if (label.hidden || !control.value) continue;
    filters[control.name] = control.value;
    descriptions.push(`${label.firstChild.data.trim()}: ${control.selectedOptions?.[0].text ?? control.value}`);
  }
  getElement("filter-summary").textContent = joinParts(descriptions);
  getElement("clear-filters").disabled = descriptions.length === 1 && filters.period === defaultPeriod;
  return filters;
}

/**
 * @param {{date: string, isInLatestRun: number}} row
 * @param {Filters} filters
 */
function isInPeriod({ date, isInLatestRun }, { period, from, to }) {
  if (period === "all") return true;
  if (period === "latest") return Boolean(isInLatestRun);
  if (period === "range") return (!from || date >= from) && (!to || (date !== "" && date <= to));
  return date.startsWith(period);
}

/**
 * Apply the filters that exams and frames have in common, and count the rows that only the period excludes.
 * @template {{operator: string, scannerId: string, date: string, isInLatestRun: number}} Row
 * @param {Row[]} candidates
 * @param {Filters} filters
 * @param {(row: Row) => string} getSearchText
 */
function filterBySharedControls(candidates, filters, getSearchText) {
  const { operator, scanner, search = "" } = filters;
  const query = search.trim().toLowerCase();
  const matches = candidates.filter(
    (row) =>
      (!operator || row.operator === operator) &&
      (!scanner || row.scannerId === scanner) &&
      (!query || getSearchText(row).toLowerCase().includes(query)),
  );
  const rows = matches.filter((row) => isInPeriod(row, filters));
  return { rows, outsidePeriodCount: matches.length - rows.length };
}

/**
 * Say why a list is empty, and link to the matches of a search that lie outside the period.
 * @param {HTMLElement} element
 * @param {string} noun
 * @param {Filters} filters
 * @param {{rows: unknown[], outsidePeriodCount: number}} selection
 */
function renderListHint(element, noun, filters, { rows, outsidePeriodCount }) {
  element.replaceChildren(rows.length ? "" : `No ${noun} matches these filters. `);
  if (filters.from > filters.to) {
    element.append("The From date is after the To date.");
  } else if (outsidePeriodCount && (filters.search || !rows.length)) {
    const text = `Show all dates: ${formatCount(outsidePeriodCount, `more ${noun}`)}`;
    element.append(createStateLink({ period: "all", from: "", to: "" }, text));
  }
  element.hidden = !element.textContent;
}
