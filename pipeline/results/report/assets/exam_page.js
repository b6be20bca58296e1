// One exam: the best frame of each plane, its other images, and the viewer.

/**
 * Return the cause of an exam's `statusReason`, and what to do about it. Backticks enclose commands and flags.
 * @param {Exam} exam
 * @param {FrameDetails[]} frames
 * @returns {[cause: string, action: string]}
 */
function explainStatusReason(exam, frames) {
  const descriptions = listDistinct(frames.flatMap((frame) => splitLines(frame.descriptions)));
  const quotedDescriptions = descriptions.map((text) => `“${text}”`).join(", ");
  const typeAction =
    "If it should be audited, ask your administrator to edit the keywords of the exam protocol (`--exam-protocol`), " +
    "or to name its type with `--exam-type`.";
  const screenAction = "ask your administrator to run `sonofleet screen` without `--model`.";
  if (exam.statusReason === "unassessed_images") {
    const files = formatCount(exam.unassessedCount, "file");
    const cause = `${files} of this exam may show a lacking plane, but could not be assessed.`;
    return [cause, `Look at the exam in your PACS. If its files are not under Failed files, ${screenAction}`];
  }
  if (exam.statusReason === "not_routed") {
    return exam.imageCount
      ? ["Its images were all graded against a single model.", `To audit it, ${screenAction}`]
      : ["None of its files could be screened.", "Failed files gives the causes."];
  }
  if (frames.length && !descriptions.length && !exam.unassessedCount) {
    return ["It has no DICOM description, so its required planes are unknown.", typeAction];
  }
  const isAmbiguous = exam.statusReason === "ambiguous_exam_type";
  const matches = isAmbiguous ? "more than one exam type" : "no exam type that is audited";
  // The report lacks the descriptions of failed files, and of frames that are too old for it.
  const quotation = descriptions.length ? ` (${quotedDescriptions})` : "";
  return [`Its DICOM descriptions${quotation} match ${matches}.`, typeAction];
}

/**
 * @param {Exam} exam
 * @param {FrameDetails[]} frames
 */
function createStatusExplanation(exam, frames) {
  const [cause, action] = explainStatusReason(exam, frames);
  const actionNodes = action.split("`").map((text, index) => (index % 2 ? createElement("code", {}, text) : text));
  return [createElement("strong", {}, `${STATUS_REASON_TEXTS[exam.statusReason]}.`), ` ${cause} `, ...actionNodes];
}

/** @param {FrameDetails} frame */
function createPreview(frame) {
  const preview = createElement("span", { class: "preview" });
  if (!frame.thumbnailUrl) return populateElement(preview, {}, ["No thumbnail"]);
  const { left, top, width, height } = computeBoundingRect(frame.panes);
  const image = createThumbnailImage(frame);
  image.addEventListener("error", () => preview.replaceChildren("Thumbnail file missing"));
  preview.append(createSvgElement("svg", { viewBox: `${left} ${top} ${width} ${height}`, "aria-hidden": true }, image));
  return preview;
}

/**
 * @param {FrameDetails} frame
 * @param {...(Node | string)} captions
 */
function createFrameCard(frame, ...captions) {
  const attributes = { type: "button", class: "card", "data-image": frame.id };
  return createElement("button", attributes, createPreview(frame), ...captions);
}

/**
 * @param {ExamPlane} plane
 * @param {FrameDetails} [frame] Its best frame.
 */
function createPlaneCard(plane, frame) {
  const captions = [createElement("strong", {}, formatPlane(plane.plane)), createBadge(getPlaneLabel(plane))];
  if (!frame) {
    const placeholder = createElement("span", { class: "preview" }, "No image of this plane was recognized");
    return createElement("div", { class: "card absent" }, placeholder, ...captions);
  }
  const reason = plane.state === "present" ? "" : capitalizeText(explainMissingPlane(plane));
  const quality = plane.quality !== null && `Quality ${formatScore(plane.quality)}`;
  return createFrameCard(frame, ...captions, createCaption(joinParts([quality, reason])));
}

/**
 * @param {Report} report
 * @param {FrameDetails} frame
 */
function createOtherImageCard(report, frame) {
  const title = createElement("strong", {}, formatFramePlane(report, frame));
  const badge = createBadge(VERDICT_LABELS[frame.category]);
  return createFrameCard(frame, title, badge, createCaption(formatFrameName(frame)));
}

/**
 * @param {string} id Of an element that holds a heading and `.cards`.
 * @param {HTMLElement[]} cards
 */
function renderCardGroup(id, cards) {
  getElement(id).hidden = !cards.length;
  replaceAllChildren(getElement(id).querySelector(".cards"), cards);
}

class ExamPage {
  #report;
  #worklist;
  #viewer;
  #renderedExam;
  #renderedFrameCount;

  /**
   * @param {Report} report
   * @param {ExamWorklist} worklist
   * @param {FrameViewer} viewer
   */
  constructor(report, worklist, viewer) {
    this.#report = report;
    this.#worklist = worklist;
    this.#viewer = viewer;
    getElement("exam-cards").addEventListener("click", ({ target }) => {
      const image = target.closest("[data-image]")?.dataset.image;
      if (!image) return;
      updateState({ image, focus: "" }, { replace: true });
      viewer.scrollIntoView();
    });
    for (const button of getElement("exam-navigation").querySelectorAll("button")) {
      button.addEventListener("click", () => updateState({ exam: button.value, image: "", focus: "" }));
    }
    addEventListener("keydown", ({ key }) => {
      if (key === "Escape" && !getElement("exam-view").hidden) getElement("back-to-exams").click();
    });
  }

  /**
   * @param {State} state
   * @param {Filters} filters Those of the worklist, through which Previous and Next step.
   */
  render(state, filters) {
    const exam = this.#report.exams.find(({ study }) => study === state.exam);
    this.#renderNavigation(exam, this.#worklist.selectExams(state, filters).rows);
    getElement("exam-content").hidden = !exam;
    if (!exam) {
      getElement("exam-title").textContent = "This report has no such exam";
      this.#renderedExam = undefined;
      return;
    }

    const rowIndices = Array.from({ length: exam.rowCount }, (_, offset) => exam.firstRowIndex + offset);
    const requestedFrames = rowIndices.map((rowIndex) => requestFrameDetails(this.#report, rowIndex));
    const isLoading = requestedFrames.includes(undefined);
    const frames = isLoading ? [] : requestedFrames;
    const getBestFrame = (plane) => (plane?.rowIndex == null ? undefined : frames[plane.rowIndex - exam.firstRowIndex]);
    // Rebuilding the cards for each selection would lose the keyboard focus.
    if (exam !== this.#renderedExam || frames.length !== this.#renderedFrameCount) {
      this.#renderedExam = exam;
      this.#renderedFrameCount = frames.length;
      this.#renderSummary(exam, frames);
      this.#renderCards(exam, frames, getBestFrame);
    }
    getElement("exam-cards").hidden = isLoading;

    const focusedPlane = exam.planes.find(({ plane }) => plane === state.focus);
    const defaultFrame = [focusedPlane, ...exam.missingPlanes, ...exam.planes].map(getBestFrame).find(Boolean);
    const frame = frames.find(({ id }) => id === state.image) ?? defaultFrame ?? frames[0];
    for (const card of getElement("exam-cards").querySelectorAll("[data-image]")) {
      card.ariaPressed = card.dataset.image === frame.id;
    }
    this.#viewer.render(getElement("exam-viewer"), frame);
  }

  focus() {
    scrollTo(0, 0);
    getElement("exam-title").focus();
  }

  /**
   * @param {Exam | undefined} exam
   * @param {Exam[]} exams
   */
  #renderNavigation(exam, exams) {
    const index = exams.indexOf(exam);
    getElement("back-to-exams").href = buildUrl({ view: "exams", image: "", focus: "" });
    getElement("exam-position").textContent =
      index < 0 ? "" : `${formatInteger(index + 1)} of ${formatInteger(exams.length)}`;
    for (const button of getElement("exam-navigation").querySelectorAll("button")) {
      const neighbor = index < 0 ? undefined : exams[index + Number(button.dataset.offset)];
      button.disabled = !neighbor;
      button.value = neighbor?.study ?? "";
    }
  }

  /**
   * @param {Exam} exam
   * @param {FrameDetails[]} frames
   */
  #renderSummary(exam, frames) {
    getElement("exam-title").replaceChildren(formatExamName(exam), " ", createBadge(STATUS_LABELS[exam.status]));
    getElement("exam-facts").textContent = joinParts([
      exam.type && `${capitalizeText(exam.type)} exam`,
      exam.date,
      exam.operator === NOT_RECORDED ? "Sonographer not recorded" : exam.operator,
      this.#report.scannerNames[exam.scannerId],
      formatCount(exam.imageCount, "image"),
    ]);
    getElement("exam-study").textContent = `Study UID ${exam.study}`;
    getElement("exam-notice").hidden = !exam.statusReason;
    getElement("exam-notice").replaceChildren(...(exam.statusReason ? createStatusExplanation(exam, frames) : []));
  }

  /**
   * @param {Exam} exam
   * @param {FrameDetails[]} frames
   * @param {(plane: ExamPlane) => FrameDetails | undefined} getBestFrame
   */
  #renderCards(exam, frames, getBestFrame) {
    const createCards = (planes) => planes.map((plane) => createPlaneCard(plane, getBestFrame(plane)));
    const bestFrames = exam.planes.map(getBestFrame);
    const otherFrames = frames.filter((frame) => frame.isBestOfFile && !bestFrames.includes(frame));
    renderCardGroup("required-planes", createCards(exam.planes.filter((plane) => plane.isRequired)));
    renderCardGroup("other-planes", createCards(exam.planes.filter((plane) => !plane.isRequired)));
    renderCardGroup("other-images", otherFrames.map((frame) => createOtherImageCard(this.#report, frame)));
    getElement("exam-unlisted").hidden = new Set(frames.map((frame) => frame.fileName)).size >= exam.imageCount;
  }
}
