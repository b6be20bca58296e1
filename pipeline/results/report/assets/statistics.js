// Completeness and quality by sonographer, scanner and month.

const TOTAL_ROW_NAME = "All exams";
// The plot area of an interval, in units of its viewBox.
const INTERVAL_PLOT_WIDTH = 100;
const INTERVAL_PLOT_VIEW_BOX = "-4 -7 108 14";

/**
 * @typedef {object} Grouping
 * @property {string} name
 * @property {(exam: Exam) => string} getKey
 * @property {(key: string, report: Report) => string} formatKey
 * @property {(key: string, filters: Filters) => ?State} getFilters The worklist's filters for one group, if any.
 * @property {boolean} [isChronological]
 */
/** @type {Grouping[]} */
const GROUPINGS = [
  {
    name: "sonographer",
    getKey: (exam) => exam.operator,
    formatKey: (operator) => operator,
    getFilters: (operator) => ({ operator }),
  },
  {
    name: "scanner",
    getKey: (exam) => exam.scannerId,
    formatKey: (scannerId, report) => report.scannerNames[scannerId] ?? NOT_RECORDED,
    getFilters: (scanner) => ({ scanner }),
  },
  {
    name: "month",
    getKey: (exam) => getMonth(exam.date),
    formatKey: (month) => (month ? formatMonth(month) : NOT_RECORDED),
    getFilters: getMonthFilters,
    isChronological: true,
  },
];

/**
 * Return the filters for the part of `month` that lies within the period, or null if no filters select it.
 * @param {string} month
 * @param {Filters} filters
 */
function getMonthFilters(month, { period, from = "", to = "" }) {
  if (!month || period === "latest") return null;
  const firstDate = `${month}-01`;
  const [year, monthNumber] = month.split("-").map(Number);
  const lastDate = `${month}-${new Date(year, monthNumber, 0).getDate()}`;
  const range = { from: from > firstDate ? from : firstDate, to: to && to < lastDate ? to : lastDate };
  return period === "range" ? range : { period: month };
}

/**
 * @param {Report} report
 * @param {Exam[]} exams
 */
function summarizeExams(report, exams) {
  const counts = countStatuses(exams);
  const qualities = exams.map((exam) => exam.quality).filter((quality) => quality !== null);
  return {
    ...counts,
    completeness: estimateProportion(counts.complete, counts.audited),
    gradedCount: qualities.length,
    quality: estimateMean(qualities, report.tQuantiles),
    mostMissing: findMostFrequent(countMissingPlanes(exams)),
  };
}

/**
 * @param {Report} report
 * @param {Exam[]} exams
 * @param {Grouping} grouping
 */
function summarizeGroups(report, exams, { getKey, formatKey, isChronological }) {
  const groups = [...Map.groupBy(exams, getKey)].map(([key, groupExams]) => ({
    key,
    name: formatKey(key, report),
    ...summarizeExams(report, groupExams),
  }));
  const sortField = isChronological ? "key" : "name";
  return groups.sort((first, second) => compareTexts(first[sortField], second[sortField]));
}

/**
 * @param {Estimate} estimate
 * @param {?number} overallValue
 */
function createIntervalPlot({ value, low, high }, overallValue) {
  const plot = createSvgElement("svg", { class: "interval", viewBox: INTERVAL_PLOT_VIEW_BOX, "aria-hidden": true });
  const toX = (fraction) => INTERVAL_PLOT_WIDTH * fraction;
  plot.append(
    createSvgElement("path", { class: "axis", d: `M0 0H${toX(1)}` }),
    createSvgElement("path", { class: "overall", d: `M${toX(overallValue)} -7V7` }),
    createSvgElement("path", { class: "range", d: `M${toX(low ?? value)} 0H${toX(high ?? value)}` }),
    createSvgElement("circle", { cx: toX(value), r: 3.5 }),
  );
  return plot;
}

/**
 * @param {string} text The formatted value.
 * @param {Estimate} estimate
 * @param {Estimate} overallEstimate
 */
function createEstimateCell(text, estimate, overallEstimate) {
  if (estimate.value === null) return createElement("td", {}, EMPTY_VALUE);
  const range = estimate.low === null ? "" : ` (${formatScore(estimate.low)}–${formatScore(estimate.high)})`;
  const label = createElement("span", {}, createElement("b", {}, text), range);
  const plot = createIntervalPlot(estimate, overallEstimate.value);
  return createElement("td", {}, createElement("div", { class: "estimate" }, label, plot));
}

/**
 * @param {Node | string} name
 * @param {ReturnType<summarizeExams>} group
 * @param {ReturnType<summarizeExams>} total
 */
function createStatisticsRow(name, group, total) {
  const createCountCell = (count) => createElement("td", { class: "number" }, formatInteger(count));
  const { values, count } = group.mostMissing;
  return createElement(
    "tr",
    {},
    createElement("th", { scope: "row" }, name),
    createCountCell(group.audited),
    createEstimateCell(formatPercent(group.complete, group.audited), group.completeness, total.completeness),
    createCountCell(group.incomplete),
    createCountCell(group.review),
    createCountCell(group.notAudited),
    createCountCell(group.gradedCount),
    createEstimateCell(formatScore(group.quality.value), group.quality, total.quality),
    createElement("td", {}, count ? `${values.join(", ")} (${formatInteger(count)})` : EMPTY_VALUE),
  );
}

/**
 * @param {Grouping} grouping
 * @param {ReturnType<summarizeGroups>} groups
 */
function downloadStatistics(grouping, groups) {
  const columns = {
    [grouping.name]: (group) => group.name,
    audited_exams: (group) => group.audited,
    complete: (group) => group.complete,
    incomplete: (group) => group.incomplete,
    review: (group) => group.review,
    not_audited: (group) => group.notAudited,
    completeness: (group) => group.completeness.value,
    completeness_low: (group) => group.completeness.low,
    completeness_high: (group) => group.completeness.high,
    graded_exams: (group) => group.gradedCount,
    quality: (group) => group.quality.value,
    quality_low: (group) => group.quality.low,
    quality_high: (group) => group.quality.high,
    most_often_lacking: (group) => group.mostMissing.values.join("; ").toLowerCase(),
  };
  downloadCsv(`exams-by-${grouping.name}.csv`, columns, groups);
}

/**
 * @param {Report} report
 * @param {Filters} filters
 */
function renderStatistics(report, filters) {
  const selection = filterExams(report, report.exams, filters);
  const total = { name: TOTAL_ROW_NAME, ...summarizeExams(report, selection.rows) };
  getElement("statistics-tiles").replaceChildren(...createExamTiles(selection.rows));
  renderListHint(getElement("statistics-hint"), "exam", filters, selection);
  for (const grouping of GROUPINGS) {
    const section = getElement(`by-${grouping.name}`);
    const groups = summarizeGroups(report, selection.rows, grouping);
    const rows = groups.map((group) => {
      const groupFilters = grouping.getFilters(group.key, filters);
      // The worklist must list the exams that the row counts, so no filter of its own may remain.
      const changes = { ...getClearedFilters(), ...filters, ...groupFilters, view: "exams" };
      return createStatisticsRow(groupFilters ? createStateLink(changes, group.name) : group.name, group, total);
    });
    section.hidden = !groups.length;
    replaceAllChildren(section.querySelector("tbody"), rows);
    section.querySelector("tfoot").replaceChildren(createStatisticsRow(total.name, total, total));
    section.querySelector("button").onclick = () => downloadStatistics(grouping, [...groups, total]);
  }
}
