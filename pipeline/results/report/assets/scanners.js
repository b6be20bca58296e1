// The verdicts of the listed images by scanner, with each scanner's daily trend.

/** @typedef {[date: string, gradedCount: number, standardCount: number]} DailyCounts */

// The plot area of a trend chart, in units of its 340 x 70 viewBox.
const TREND_LEFT = 40;
const TREND_WIDTH = 290;
const TREND_BOTTOM = 52;
const TREND_HEIGHT = 45;

/**
 * @param {Report} report
 * @param {string} scannerId
 */
function createScannerLabel(report, scannerId) {
  const label = createElement("span", {}, report.scannerNames[scannerId]);
  if (report.driftAlerts.some((alert) => alert.scannerId === scannerId)) {
    label.append(" ", createElement("span", { class: "badge review" }, "Changed"));
  }
  label.append(createCaption(scannerId));
  return label;
}

/**
 * @param {Report} report
 * @param {ListedFrame[]} frames
 */
function renderScannerTable(report, frames) {
  const framesByScanner = Map.groupBy(frames, (frame) => frame.scannerId);
  const scannerIds = listScannerIds(report).filter((scannerId) => framesByScanner.has(scannerId));
  const rows = scannerIds.map((scannerId) => {
    const { graded, standard, nonStandard, review, structureCounts } = summarizeFrames(framesByScanner.get(scannerId));
    const trend = report.trends[scannerId];
    return [
      createScannerLabel(report, scannerId),
      formatInteger(graded),
      formatPercent(standard, graded),
      formatInteger(nonStandard),
      formatInteger(review),
      findMostFrequent(structureCounts).values.join(", ") || EMPTY_VALUE,
      trend ? createTrendChart(trend) : EMPTY_VALUE,
    ];
  });
  const headers = [
    "Scanner",
    "Graded images",
    "Standard",
    "Non-standard",
    "Review",
    "Most often not seen or not clear",
    "Standard by date (not filtered)",
  ];
  getElement("scanners").hidden = !rows.length;
  getElement("scanner-table").replaceChildren(createTable(headers, rows));
}

/** @param {DailyCounts} dailyCounts */
function formatDailyCounts([date, gradedCount, standardCount]) {
  return `${date}: ${formatPercent(standardCount, gradedCount)} of ${formatCount(gradedCount, "image")}`;
}

/**
 * @param {number} x
 * @param {number} y
 * @param {string} text
 * @param {"start" | "end"} [anchor]
 */
function createAxisLabel(x, y, text, anchor = "end") {
  return createSvgElement("text", { x, y, "text-anchor": anchor }, text);
}

/**
 * Plot the fraction of standard images against the acquisition date.
 * @param {DailyCounts[]} days Not empty, oldest first.
 */
function createTrendChart(days) {
  const [firstDate] = days[0];
  const [lastDate] = days.at(-1);
  const spanMs = Date.parse(lastDate) - Date.parse(firstDate);
  const points = days.map(([date, gradedCount, standardCount]) => {
    const elapsedMs = Date.parse(date) - Date.parse(firstDate);
    // A single date is drawn at the right edge.
    const offsetX = spanMs ? (TREND_WIDTH * elapsedMs) / spanMs : TREND_WIDTH;
    return [TREND_LEFT + offsetX, TREND_BOTTOM - (TREND_HEIGHT * standardCount) / gradedCount];
  });
  const markers = points.map(([cx, cy], index) => {
    const tooltip = createSvgElement("title", {}, formatDailyCounts(days[index]));
    return createSvgElement("circle", { cx, cy, r: 2.5 }, tooltip);
  });
  const description = `From ${formatDailyCounts(days[0])} to ${formatDailyCounts(days.at(-1))}`;
  return createSvgElement(
    "svg",
    { class: "trend", viewBox: "0 0 340 70", role: "img", "aria-label": description },
    createSvgElement("path", { class: "grid", d: "M36 7H334M36 52H334" }),
    createAxisLabel(32, 11, "100%"),
    createAxisLabel(32, 55, "0%"),
    createAxisLabel(36, 67, spanMs ? firstDate : "", "start"),
    createAxisLabel(334, 67, lastDate),
    createSvgElement("polyline", { points: points.join(" ") }),
    ...markers,
  );
}
