// The parts of the page that no filter changes: the header, notices, failed files and models.

/** @typedef {{scannerId: string, plane: ?string, date: string, changes: string[], adaptCommand: ?string}} DriftAlert */
/**
 * @typedef {object} UnscreenedFiles
 * @property {number} failedCount
 * @property {{source: string, reason: string}[]} failedFiles May be truncated.
 * @property {[reason: string, count: number][]} skippedCounts
 */
/**
 * @typedef {object} ModelUsage
 * @property {string} id
 * @property {string} purpose
 * @property {?string} parentId
 * @property {string} firstUsed
 * @property {string} lastUsed
 * @property {number} frameCount
 */

const HOUR_MS = 3600 * 1000;
const DAY_MS = 24 * HOUR_MS;
// A daily run may start or end a little later than the one before.
const STALE_AFTER_MS = 26 * HOUR_MS;
const STALE_CHECK_INTERVAL_MS = 60 * 1000;

/** @param {Report} report */
function renderOverview(report) {
  const { latestRun, generatedAt } = report;
  const runTimes = latestRun && DATE_TIME_FORMAT.formatRange(new Date(latestRun.start), new Date(latestRun.end));
  getElement("subtitle").textContent = joinParts([
    runTimes && `Latest run: ${runTimes}`,
    `Report written ${DATE_TIME_FORMAT.format(new Date(generatedAt))}`,
  ]);
  getElement("drift-alerts").append(...report.driftAlerts.map((alert) => createDriftAlert(report, alert)));
  if (report.unlistedFrameCount) {
    getElement("images-unlisted").textContent =
      `This list omits the ${formatCount(report.unlistedFrameCount, "frame")} that were screened earliest.`;
  }
  if (report.untaggedFileCount) {
    getElement("untagged-note").textContent =
      `The Images tab also has ${formatCount(report.untaggedFileCount, "file")} without a DICOM study.`;
  }
  renderUnscreenedFiles(report.unscreenedFiles);
  renderModels(report.models);
}

/**
 * Show a notice if the newest result is old by the viewer's clock.
 * @param {Report} report
 */
function renderStaleNotice({ latestRun }) {
  const ageMs = latestRun ? Date.now() - Date.parse(latestRun.end) : 0;
  const age = ageMs < 2 * DAY_MS ? `${Math.floor(ageMs / HOUR_MS)} hours` : `${Math.floor(ageMs / DAY_MS)} days`;
  getElement("stale-notice").hidden = ageMs <= STALE_AFTER_MS;
  getElement("stale-age").textContent = age;
}

/**
 * @param {Report} report
 * @param {DriftAlert} alert
 */
function createDriftAlert(report, { scannerId, plane, date, changes, adaptCommand }) {
  const subject = `${report.scannerNames[scannerId]} has changed${plane ? ` in the ${plane} plane` : ""}`;
  const alert = createElement(
    "div",
    { class: "alert" },
    createElement("strong", {}, subject),
    ` as of ${date}: ${changes.join("; ")} than on earlier dates. Check its preset and probe.`,
  );
  if (adaptCommand) {
    const command = createElement("code", {}, adaptCommand);
    alert.append(" If the change is permanent, ask your administrator to run ", command);
  }
  return alert;
}

/** @param {UnscreenedFiles} unscreenedFiles */
function renderUnscreenedFiles({ failedCount, failedFiles, skippedCounts }) {
  const section = getElement("failed-view");
  getElement("failed-count").textContent = failedCount ? formatInteger(failedCount) : "";
  const rows = failedFiles.map((file) => [file.source, capitalizeText(file.reason)]);
  section.append(failedCount ? createTable(["File", "Cause"], rows) : createNote("None."));
  const unlistedCount = failedCount - failedFiles.length;
  if (unlistedCount > 0) {
    section.append(createNote(`And ${formatInteger(unlistedCount)} more, which the CSV export lists.`));
  }
  for (const [reason, count] of skippedCounts) {
    section.append(createNote(`${formatCount(count, "file")} skipped: ${reason}.`));
  }
}

/** @param {ModelUsage[]} models */
function renderModels(models) {
  const rows = models.map((model) => [
    model.purpose,
    model.id,
    model.parentId ?? EMPTY_VALUE,
    model.firstUsed,
    model.lastUsed,
    formatInteger(model.frameCount),
  ]);
  const headers = ["Used for", "Model", "Adapted from", "First used", "Last used", "Frames"];
  getElement("models-view").append(createTable(headers, rows));
}
