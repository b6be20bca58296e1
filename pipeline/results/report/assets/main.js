// The entry point. It renders the view that the URL names, whenever the URL changes.

/**
 * The data of one report, written by `write_site_report` in site.py.
 * @typedef {object} Report
 * @property {string} generatedAt
 * @property {?{start: string, end: string}} latestRun Null if no frame was screened.
 * @property {Exam[]} exams An `EncodedTable` until `renderReport` decodes it with `examPlanes`.
 * @property {EncodedTable} examPlanes
 * @property {number[]} tQuantiles
 * @property {string[]} planeOrder The standard planes.
 * @property {string[]} planes Those that any frame shows.
 * @property {string[]} months Those with a screened frame, oldest first.
 * @property {string[]} operators
 * @property {Record<string, string>} scannerNames By scanner id.
 * @property {DriftAlert[]} driftAlerts
 * @property {Record<string, DailyCounts[]>} trends By scanner id, oldest date first.
 * @property {ModelUsage[]} models
 * @property {UnscreenedFiles} unscreenedFiles
 * @property {Record<string, Config>} configs By run config id.
 * @property {number} untaggedFileCount Screened files that belong to no exam.
 * @property {number} unlistedFrameCount Frames that are too old for the list of images.
 * @property {string} frameListScript This and the other scripts are loaded on demand.
 * @property {string} examFileNamesScript
 * @property {string[]} detailScripts
 * @property {number} framesPerDetailScript
 */
/**
 * @typedef {object} View
 * @property {(state: State, filters: Filters) => void} [render] Absent if no filter applies.
 * @property {() => void} [focus] Called when the user moves between a view and its parent.
 * @property {string} [parent] The view whose tab and filters it shares.
 * @property {string} [defaultPeriod]
 */

/** @param {Report} report */
function getDefaultView(report) {
  if (!report.latestRun) return "failed";
  return report.exams.some((exam) => exam.isInLatestRun && exam.statusReason !== "not_routed") ? "exams" : "images";
}

/**
 * @param {Report} report
 * @returns {Record<string, View>}
 */
function createViews(report) {
  const viewer = new FrameViewer(report);
  const worklist = new ExamWorklist(report);
  const examPage = new ExamPage(report, worklist, viewer);
  const frameList = new FrameList(report, viewer);
  const hasLatestExams = report.exams.some((exam) => exam.isInLatestRun);
  const defaultPeriod = hasLatestExams ? "latest" : "all";
  return {
    exams: { render: worklist.render.bind(worklist), focus: () => worklist.focus(), defaultPeriod },
    exam: { render: examPage.render.bind(examPage), focus: () => examPage.focus(), defaultPeriod, parent: "exams" },
    statistics: { render: (_state, filters) => renderStatistics(report, filters), defaultPeriod: "all" },
    images: { render: frameList.render.bind(frameList), defaultPeriod: "latest" },
    failed: {},
    models: {},
  };
}

/**
 * @param {Report} report
 * @param {string} currentTab
 */
function renderTabs(report, currentTab) {
  for (const link of document.querySelectorAll("nav a")) {
    const { view } = link.dataset;
    link.href = buildUrl({ ...CLEARED_SELECTION, view, focus: "" });
    link.ariaCurrent = view === currentTab ? "page" : null;
    link.hidden = "needsExams" in link.dataset && !report.exams.length;
  }
}

/**
 * Render the whole page. The report's first data script calls this.
 * @param {Report} report
 */
function renderReport(report) {
  report.exams = decodeExams(report.exams, report.examPlanes);
  renderOverview(report);
  mountFilters(report);
  const views = createViews(report);
  const defaultView = getDefaultView(report);
  let previousName;

  function renderPage() {
    const state = readUrlState();
    const name = Object.hasOwn(views, state.view) ? state.view : defaultView;
    const view = views[name];
    const tab = view.parent ?? name;
    renderStaleNotice(report);
    renderTabs(report, tab);
    for (const otherName of Object.keys(views)) {
      getElement(`${otherName}-view`).hidden = otherName !== name;
    }
    getElement("drift-alerts").hidden = Boolean(view.parent);
    getElement("filter-bar").hidden = !view.render || Boolean(view.parent);
    view.render?.(state, syncFilters(tab, state, view.defaultPeriod));
    const isReturning = views[previousName]?.parent === name;
    if (previousName && name !== previousName && (view.parent || isReturning)) view.focus();
    previousName = name;
  }

  /** @param {boolean} value */
  function setPrinting(value) {
    if (isPrinting === value) return;
    isPrinting = value;
    renderPage();
  }

  addEventListener(RENDER_EVENT, renderPage);
  addEventListener("popstate", renderPage);
  addEventListener("beforeprint", () => setPrinting(true));
  addEventListener("afterprint", () => setPrinting(false));
  matchMedia("print").addEventListener("change", ({ matches }) => setPrinting(matches));
  // A tab can stay open for days.
  setInterval(() => renderStaleNotice(report), STALE_CHECK_INTERVAL_MS);
  getElement("print").addEventListener("click", () => print());
  renderPage();
}
