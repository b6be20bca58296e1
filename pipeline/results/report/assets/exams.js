// The exam worklist: a row for each exam, and a cell for each required plane.

/**
 * @typedef {object} Exam
 * @property {number} index In `Report.exams`.
 * @property {string} study
 * @property {string} accession
 * @property {string} operator
 * @property {string} scannerId
 * @property {string} date
 * @property {string} type Empty if it is unknown.
 * @property {keyof STATUS_LABELS} status
 * @property {0 | 1} isInLatestRun Whether the latest run screened any of its images.
 * @property {keyof STATUS_REASON_TEXTS | ""} statusReason Why the status does not follow from the planes alone.
 * @property {number} unassessedCount Files that failed, or that were screened with `--model`.
 * @property {number} imageCount
 * @property {?number} firstRowIndex Locates the `FrameDetails` of its `rowCount` frames.
 * @property {number} rowCount
 * @property {ExamPlane[]} planes
 * @property {ExamPlane[]} missingPlanes The required planes that are not present.
 * @property {?number} quality The mean quality of the best frames of its required, graded planes.
 */
/**
 * @typedef {object} ExamPlane
 * @property {string} plane
 * @property {0 | 1} isRequired
 * @property {0 | 1} isGraded
 * @property {"present" | "review" | "poor" | "absent"} state
 * @property {?number} quality Of the best frame, as are `reason` and `rowIndex`.
 * @property {string} reason
 * @property {?number} rowIndex
 */

const EXAM_PAGE_SIZE = 25;
const STATUSES_WORST_FIRST = Object.keys(STATUS_LABELS);
const STATUS_REASON_TEXTS = {
  unknown_exam_type: "Exam type not recognized",
  ambiguous_exam_type: "Several exam types match",
  not_routed: "Planes not checked",
  unassessed_images: "Some images were not assessed",
};
const EXAM_SORT_KEYS = {
  status: (exam) => STATUSES_WORST_FIRST.indexOf(exam.status),
  accession: (exam) => exam.accession,
  date: (exam) => exam.date,
  operator: (exam) => exam.operator,
  quality: (exam) => exam.quality,
};

/**
 * @param {EncodedTable} examTable
 * @param {EncodedTable} planeTable The planes of all exams, in the same order.
 * @returns {Exam[]}
 */
function decodeExams(examTable, planeTable) {
  const exams = decodeTable(examTable);
  const planes = decodeTable(planeTable);
  let planeStart = 0;
  for (const [index, exam] of exams.entries()) {
    exam.index = index;
    exam.operator ||= NOT_RECORDED;
    exam.planes = planes.slice(planeStart, planeStart + exam.planeCount);
    planeStart += exam.planeCount;
    exam.missingPlanes = exam.planes.filter((plane) => plane.isRequired && plane.state !== "present");
    const gradedPlanes = exam.planes.filter((plane) => plane.isRequired && plane.quality !== null);
    exam.quality = computeMean(gradedPlanes.map((plane) => plane.quality));
  }
  return exams;
}

/**
 * @param {Report} report
 * @param {Exam[]} exams
 */
function listRequiredPlanes(report, exams) {
  return report.planeOrder.filter((name) => exams.some((exam) => findRequiredPlane(exam, name)));
}

/** @param {ExamPlane} plane */
function getPlaneLabel({ state, isGraded }) {
  const presentLabel = isGraded ? VERDICT_LABELS.standard : VERDICT_LABELS.recognized;
  const labels = { absent: ABSENT_LABEL, poor: VERDICT_LABELS["non-standard"], review: VERDICT_LABELS.review };
  return labels[state] ?? presentLabel;
}

/** @param {ExamPlane} plane One that is not present. */
function explainMissingPlane({ state, reason }) {
  return state === "absent" ? "no image" : reason;
}

/**
 * Return one line for each reason that an exam is not complete.
 * @param {Exam} exam
 */
function listExamReasons(exam) {
  const reasons = exam.missingPlanes.map((plane) => `${formatPlane(plane.plane)}: ${explainMissingPlane(plane)}`);
  return exam.statusReason ? [...reasons, STATUS_REASON_TEXTS[exam.statusReason]] : reasons;
}

/** @param {Exam} exam */
function formatExamName(exam) {
  return exam.accession || "No accession number";
}

/**
 * @param {Report} report
 * @param {Exam[]} exams
 * @param {Filters} filters
 * @param {string[]} [fileNames] By exam index. Needed only for a search.
 */
function filterExams(report, exams, filters, fileNames) {
  const { status, type, missing } = filters;
  const statuses = status === "attention" ? ["incomplete", "review"] : [status];
  const candidates = exams.filter(
    (exam) =>
      (!status || statuses.includes(exam.status)) &&
      (!type || exam.type === type) &&
      (!missing || exam.missingPlanes.some(({ plane }) => plane === missing)),
  );
  return filterBySharedControls(candidates, filters, (exam) => {
    const identifiers = [exam.accession, exam.operator, report.scannerNames[exam.scannerId], exam.date, exam.type];
    // A part of a UID would match most searches for a number.
    const study = exam.study === filters.search.trim() ? exam.study : "";
    return [...identifiers, study, ...listExamReasons(exam), fileNames?.[exam.index]].join("\n");
  });
}

/** @param {Exam[]} exams */
function countStatuses(exams) {
  const counts = countValues(exams, (exam) => [exam.status]);
  const [incomplete, review, notAudited, complete] = STATUSES_WORST_FIRST.map((status) => counts.get(status) ?? 0);
  return { incomplete, review, notAudited, complete, audited: exams.length - notAudited };
}

/** @param {Exam[]} exams */
function countMissingPlanes(exams) {
  return countValues(exams, (exam) => exam.missingPlanes.map(({ plane }) => formatPlane(plane)));
}

/** @param {Exam[]} exams */
function createExamTiles(exams) {
  const { complete, incomplete, review, notAudited, audited } = countStatuses(exams);
  const structureCounts = countValues(exams, (exam) =>
    exam.missingPlanes
      .filter(({ reason }) => reason)
      .flatMap(({ plane, reason }) =>
        listDeficientStructures(parseStructureStates(reason)).map((name) => `${capitalizeText(name)} (${plane})`),
      ),
  );
  const completeCaption = `complete: ${formatInteger(complete)} of ${formatCount(audited, "audited exam")}`;
  return [
    createTile("standard wide", formatPercent(complete, audited), completeCaption),
    createTile("non-standard", formatInteger(incomplete), "incomplete"),
    createTile("review", formatInteger(review), "to review"),
    createTile("", formatInteger(notAudited), "not audited"),
    createMostFrequentTile(countMissingPlanes(exams), "most often lacking", "exam"),
    createMostFrequentTile(structureCounts, "most often not seen or not clear", "exam"),
  ];
}

/**
 * @param {Exam} exam
 * @param {string} planeName
 */
function findRequiredPlane(exam, planeName) {
  return exam.planes.find(({ plane, isRequired }) => isRequired && plane === planeName);
}

/**
 * @param {Exam} exam
 * @param {string} planeName
 */
function createPlaneCell(exam, planeName) {
  const plane = findRequiredPlane(exam, planeName);
  if (!plane) return createElement("td", { class: "plane not-required", "aria-label": "Not required" });
  const { className, symbol, text } = getPlaneLabel(plane);
  const content = [createElement("b", { "aria-hidden": true }, symbol), createElement("span", {}, text)];
  return createElement(
    "td",
    { class: "plane", "data-plane": planeName, "data-label": formatPlane(planeName) },
    createElement("div", { class: `state ${className}` }, ...content),
  );
}

class ExamWorklist {
  #report;
  #examsWorstFirst;
  #table;
  #rows = [];
  #planeNames = [];
  #computeSelection = memoizeLast((filtersJson, sort, fileNames) => {
    const exams = this.#examsWorstFirst;
    const { rows, outsidePeriodCount } = filterExams(this.#report, exams, JSON.parse(filtersJson), fileNames);
    return { rows: sortRows(rows, sort, EXAM_SORT_KEYS), outsidePeriodCount };
  });

  /** @param {Report} report */
  constructor(report) {
    this.#report = report;
    this.#examsWorstFirst = report.exams.toSorted(
      (first, second) => second.missingPlanes.length - first.missingPlanes.length || compareQualities(first, second),
    );
    this.#table = new PagedTable({
      table: getElement("exam-list"),
      pager: getElement("exam-pager"),
      pageSize: EXAM_PAGE_SIZE,
      sortParameter: "sort",
      sortKeys: EXAM_SORT_KEYS,
      selectionParameter: "exam",
      getId: (exam) => exam.study,
      onActivate: (exam, target) => {
        const focus = target?.closest("[data-plane]")?.dataset.plane ?? "";
        updateState({ view: "exam", exam: exam.study, image: "", focus });
      },
    });
    getElement("export-exams").addEventListener("click", () => this.#downloadCsv());
  }

  /**
   * Return the filtered and sorted exams.
   * @param {State} state
   * @param {Filters} filters
   */
  selectExams(state, filters) {
    const fileNames = filters.search ? requestData(this.#report.examFileNamesScript, (names) => names) : undefined;
    return this.#computeSelection(JSON.stringify(filters), state.sort, fileNames);
  }

  /**
   * @param {State} state
   * @param {Filters} filters
   */
  render(state, filters) {
    const selection = this.selectExams(state, filters);
    if (selection.rows !== this.#rows) {
      this.#rows = selection.rows;
      this.#planeNames = listRequiredPlanes(this.#report, this.#rows);
      getElement("exam-tiles").replaceChildren(...createExamTiles(this.#rows));
      this.#renderPlaneHeaders();
    }
    this.#table.render(this.#rows, state, (exam) => this.#createCells(exam));
    renderListHint(getElement("exam-hint"), "exam", filters, selection);
    getElement("export-exams").disabled = !this.#rows.length;
  }

  focus() {
    this.#table.focusSelectedRow();
  }

  #renderPlaneHeaders() {
    for (const header of getElement("exam-list").querySelectorAll("th.plane")) {
      header.remove();
    }
    const headers = this.#planeNames.map((name) => createElement("th", { class: "plane" }, formatPlane(name)));
    getElement("exam-quality-header").before(...headers);
  }

  /** @param {Exam} exam */
  #createCells(exam) {
    const link = createStateLink({ view: "exam", exam: exam.study, image: "", focus: "" }, formatExamName(exam));
    link.tabIndex = -1;
    const reasons = listExamReasons(exam).map((reason) => createElement("div", {}, reason));
    const scannerName = this.#report.scannerNames[exam.scannerId] ?? "";
    return [
      createElement("td", { class: "status" }, createBadge(STATUS_LABELS[exam.status])),
      createElement("td", { class: "name" }, link, createCaption(capitalizeText(exam.type))),
      createElement("td", { class: "date" }, exam.date),
      createElement("td", { class: "operator" }, exam.operator, createCaption(scannerName)),
      ...this.#planeNames.map((name) => createPlaneCell(exam, name)),
      createElement("td", { class: "quality number" }, formatScore(exam.quality)),
      createElement("td", { class: "reasons" }, ...reasons),
    ];
  }

  #downloadCsv() {
    const planeColumns = this.#planeNames.map((name) => [
      name,
      (exam) => {
        const plane = findRequiredPlane(exam, name);
        return plane ? getPlaneLabel(plane).text.toLowerCase() : "not required";
      },
    ]);
    const columns = {
      accession: (exam) => exam.accession,
      date: (exam) => exam.date,
      exam_type: (exam) => exam.type,
      sonographer: (exam) => exam.operator,
      scanner: (exam) => this.#report.scannerNames[exam.scannerId] ?? "",
      status: (exam) => exam.status,
      missing_planes: (exam) => exam.missingPlanes.map(({ plane }) => plane).join("; "),
      ...Object.fromEntries(planeColumns),
      quality: (exam) => exam.quality,
      reasons: (exam) => listExamReasons(exam).join(". "),
      study: (exam) => exam.study,
    };
    downloadCsv("exams.csv", columns, this.#rows);
  }
}
