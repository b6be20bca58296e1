// The list of images, which also reports files that belong to no exam.

/**
 * @typedef {object} Frame
 * @property {string} id
 * @property {string} fileName
 * @property {number} frameIndex Zero-based position in the file.
 * @property {number} frameCount Frames in the file.
 * @property {string} configId
 * @property {string} plane Empty if the run had no classifier.
 * @property {string} verdict Empty if no model grades the plane.
 * @property {keyof VERDICT_LABELS} category The verdict, or why there is none.
 * @property {?number} quality From 0 to 1.
 * @property {string} reason
 * @property {string} missingStructures One on each line.
 * @property {string} date
 * @property {string} scannerId
 * @property {0 | 1} isBestOfFile Whether it is its file's best frame of its plane.
 */
/**
 * @typedef {Frame & {rowIndex: number, examIndex: ?number, accession: string, operator: string, isBestOfStudy: 0 | 1,
 *   isInLatestRun: 0 | 1, deficientStructures: string[]}} ListedFrame `rowIndex` locates its `FrameDetails`.
 */

const FRAME_PAGE_SIZE = 12;
const FRAME_CATEGORIES_WORST_FIRST = Object.keys(VERDICT_LABELS);
const FRAME_SORT_KEYS = {
  verdict: (frame) => FRAME_CATEGORIES_WORST_FIRST.indexOf(frame.category),
  quality: (frame) => frame.quality,
  file: (frame) => frame.fileName,
  reason: (frame) => frame.reason,
  date: (frame) => frame.date,
};

/** @param {Frame} frame */
function formatFrameName(frame) {
  if (frame.frameCount <= 1) return frame.fileName;
  return `${frame.fileName} · frame ${frame.frameIndex + 1} of ${frame.frameCount}`;
}

/**
 * @param {Report} report
 * @param {EncodedTable} table
 * @returns {Frame[]}
 */
function decodeFrames(report, table) {
  const frames = decodeTable(table);
  for (const frame of frames) {
    frame.category = frame.verdict || (report.planeOrder.includes(frame.plane) ? "recognized" : "no-plane");
  }
  return frames;
}

/**
 * Whether `--model` graded the frame against a plane that it does not show. Its boxes then mean nothing.
 * @param {Report} report
 * @param {Frame} frame
 */
function showsOtherPlane(report, frame) {
  const gradedPlane = report.configs[frame.configId].plane;
  return Boolean(gradedPlane && frame.plane && gradedPlane !== frame.plane);
}

/**
 * Name a frame's plane. A verdict against another plane must not read as the grade of this one.
 * @param {Report} report
 * @param {Frame} frame
 */
function formatFramePlane(report, frame) {
  const suffix = showsOtherPlane(report, frame) ? `, not ${report.configs[frame.configId].plane}` : "";
  return formatPlane(frame.plane) + suffix;
}

/**
 * Name a structure with its plane if the report has several, since two planes can use one name.
 * @param {Report} report
 * @param {Config} config
 * @param {string} displayName
 */
function formatStructureLabel(report, config, displayName) {
  const getScope = ({ plane, title }) => plane || title;
  const graders = Object.values(report.configs).filter(({ title }) => title);
  const hasOtherScope = graders.some((grader) => getScope(grader) !== getScope(config));
  return capitalizeText(displayName) + (hasOtherScope ? ` (${getScope(config)})` : "");
}

/** @param {Report} report */
function listStructureLabels(report) {
  const labels = Object.values(report.configs).flatMap((config) =>
    config.structures
      .filter((structure) => structure.isRequired)
      .map((structure) => formatStructureLabel(report, config, structure.displayName)),
  );
  return listDistinct(labels);
}

/**
 * @param {Report} report
 * @param {EncodedTable} table
 * @returns {ListedFrame[]} Lowest quality first.
 */
function decodeFrameList(report, table) {
  const frames = decodeFrames(report, table);
  const labelsByVerdictKey = new Map();
  for (const frame of frames) {
    const key = [frame.configId, frame.plane, frame.reason, frame.missingStructures].join("\0");
    if (!labelsByVerdictKey.has(key)) {
      const states = parseStructureStates(frame.reason, splitLines(frame.missingStructures));
      const names = showsOtherPlane(report, frame) ? [] : listDeficientStructures(states);
      const config = report.configs[frame.configId];
      labelsByVerdictKey.set(key, names.map((name) => formatStructureLabel(report, config, name)));
    }
    frame.deficientStructures = labelsByVerdictKey.get(key);
    frame.operator ||= NOT_RECORDED;
  }
  return frames.sort(compareQualities);
}

/**
 * @param {Report} report
 * @param {ListedFrame[]} frames
 * @param {Filters} filters
 */
function filterFrames(report, frames, filters) {
  const { verdict, plane, structure, show } = filters;
  const categories = verdict === "attention" ? ["non-standard", "review"] : [verdict];
  const candidates = frames.filter(
    (frame) =>
      (show === "all" || (show === "study" ? frame.isBestOfStudy : frame.isBestOfFile)) &&
      (!verdict || categories.includes(frame.category)) &&
      (!plane || frame.plane === plane) &&
      (!structure || frame.deficientStructures.includes(structure)),
  );
  return filterBySharedControls(candidates, filters, (frame) => {
    const scannerName = report.scannerNames[frame.scannerId];
    return [frame.fileName, frame.accession, frame.operator, scannerName, frame.date, frame.reason].join("\n");
  });
}

/** @param {ListedFrame[]} frames */
function summarizeFrames(frames) {
  const counts = countValues(frames, (frame) => [frame.verdict]);
  const getCount = (verdict) => counts.get(verdict) ?? 0;
  return {
    graded: frames.length - getCount(""),
    standard: getCount("standard"),
    nonStandard: getCount("non-standard"),
    review: getCount("review"),
    structureCounts: countValues(frames, (frame) => frame.deficientStructures),
  };
}

/** @param {ListedFrame[]} frames */
function createFrameTiles(frames) {
  const { graded, standard, nonStandard, review, structureCounts } = summarizeFrames(frames);
  const standardCaption = `standard: ${formatInteger(standard)} of ${formatCount(graded, "graded image")}`;
  return [
    createTile("standard wide", formatPercent(standard, graded), standardCaption),
    createTile("non-standard", formatInteger(nonStandard), "non-standard"),
    createTile("review", formatInteger(review), "to review"),
    createTile("", formatInteger(frames.length - graded), "not graded"),
    createMostFrequentTile(structureCounts, "most often not seen or not clear", "image"),
  ];
}

/**
 * @param {Report} report
 * @param {ListedFrame} frame
 */
function createFrameCells(report, frame) {
  const caption = createCaption(joinParts([formatFramePlane(report, frame), frame.accession]));
  return [
    createElement("td", {}, createBadge(VERDICT_LABELS[frame.category])),
    createElement("td", { class: "number" }, formatScore(frame.quality)),
    createElement("td", { class: "name" }, createElement("span", {}, formatFrameName(frame)), caption),
    createElement("td", { class: "reasons" }, capitalizeText(frame.reason)),
    createElement("td", { class: "date" }, frame.date),
  ];
}

class FrameList {
  #report;
  #viewer;
  #table;
  #rows = [];
  #computeSelection = memoizeLast((frames, filtersJson, sort) => {
    const { rows, outsidePeriodCount } = filterFrames(this.#report, frames, JSON.parse(filtersJson));
    return { rows: sortRows(rows, sort, FRAME_SORT_KEYS), outsidePeriodCount };
  });

  /**
   * @param {Report} report
   * @param {FrameViewer} viewer
   */
  constructor(report, viewer) {
    this.#report = report;
    this.#viewer = viewer;
    this.#table = new PagedTable({
      table: getElement("list"),
      pager: getElement("image-pager"),
      pageSize: FRAME_PAGE_SIZE,
      sortParameter: "imageSort",
      sortKeys: FRAME_SORT_KEYS,
      selectionParameter: "image",
      getId: (frame) => frame.id,
      onSelect: () => viewer.scrollIntoView(),
    });
    getElement("export-images").addEventListener("click", () => this.#downloadCsv());
  }

  /**
   * @param {State} state
   * @param {Filters} filters
   */
  render(state, filters) {
    const report = this.#report;
    const frames = requestData(report.frameListScript, (table) => decodeFrameList(report, table));
    getElement("images-loading").hidden = Boolean(frames);
    getElement("images-content").hidden = !frames;
    if (!frames) return;

    const selection = this.#computeSelection(frames, JSON.stringify(filters), state.imageSort);
    if (selection.rows !== this.#rows) {
      this.#rows = selection.rows;
      getElement("image-tiles").replaceChildren(...createFrameTiles(this.#rows));
      renderScannerTable(report, this.#rows);
    }
    this.#table.render(this.#rows, state, (frame) => createFrameCells(report, frame));
    renderListHint(getElement("image-hint"), "image", filters, selection);
    getElement("export-images").disabled = !this.#rows.length;
    const frame = this.#table.selectedRow;
    const details = frame && requestFrameDetails(report, frame.rowIndex);
    this.#viewer.render(getElement("image-viewer"), details, report.exams[frame?.examIndex]);
  }

  #downloadCsv() {
    const columns = {
      file: (frame) => frame.fileName,
      frame: (frame) => frame.frameIndex,
      accession: (frame) => frame.accession,
      date: (frame) => frame.date,
      sonographer: (frame) => frame.operator,
      scanner: (frame) => this.#report.scannerNames[frame.scannerId],
      plane: (frame) => frame.plane,
      verdict: (frame) => VERDICT_LABELS[frame.category].text.toLowerCase(),
      quality: (frame) => frame.quality,
      reason: (frame) => frame.reason,
    };
    downloadCsv("images.csv", columns, this.#rows);
  }
}
