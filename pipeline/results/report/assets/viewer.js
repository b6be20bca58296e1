// The viewer of the selected frame: a zoomable thumbnail with its overlays, and the legend.

/**
 * What the viewer needs of a frame. Coordinates are pixels of the full frame.
 * @typedef {Frame & object} FrameDetails
 * @property {number} width
 * @property {number} height
 * @property {[x0: number, y0: number, x1: number, y1: number][]} panes
 * @property {string} panePlanes One on each line.
 * @property {?number} planeScore
 * @property {string} thumbnailUrl Empty if none was drawn.
 * @property {string} boxes For `parseBoxes`.
 * @property {string} heatmap For `drawHeatmap`.
 * @property {number} viewCount
 * @property {string} descriptions The DICOM descriptions, one on each line.
 */
/** @typedef {{plane: string, title: string, structures: Structure[]}} Config Its structures are in label order. */
/** @typedef {{name: string, displayName: string, isRequired: boolean}} Structure */

const ZOOM_STEP = 1.5;
const MAX_ZOOM = 8;
const PAN_STEP_PX = 40;
const PAN_DIRECTIONS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const ZOOM_FACTORS = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP, 0: 1 / MAX_ZOOM };
// Scrolling by this distance doubles the zoom.
const WHEEL_DOUBLING_PX = 200;
const THUMBNAIL_NOT_DRAWN =
  "No thumbnail was drawn: the file has moved or changed, or the limit on new thumbnails was reached. " +
  "Run sonofleet report again, with --input if the files have moved.";
const THUMBNAIL_DELETED =
  "The thumbnail's file is missing from the report's directory. Reload the page, or run sonofleet report again.";

/**
 * @param {Report} report
 * @param {number} rowIndex
 * @returns {FrameDetails | undefined} Undefined while its script is loading.
 */
function requestFrameDetails(report, rowIndex) {
  const url = report.detailScripts[Math.floor(rowIndex / report.framesPerDetailScript)];
  return requestData(url, (table) => decodeFrames(report, table))?.[rowIndex % report.framesPerDetailScript];
}

/**
 * @param {FrameDetails["panes"]} panes
 * @returns {Rect}
 */
function computeBoundingRect(panes) {
  const left = Math.min(...panes.map((pane) => pane[0]));
  const top = Math.min(...panes.map((pane) => pane[1]));
  const right = Math.max(...panes.map((pane) => pane[2]));
  const bottom = Math.max(...panes.map((pane) => pane[3]));
  return { left, top, width: right - left, height: bottom - top };
}

/** @param {FrameDetails} frame */
function createThumbnailImage({ thumbnailUrl, width, height }) {
  return createSvgElement("image", { href: thumbnailUrl, width, height, preserveAspectRatio: "none" });
}

/**
 * @param {Structure} structure
 * @param {number} label
 * @param {Box[]} boxes
 * @param {string} [state] What the verdict says of the structure.
 */
function createLegendEntry({ name, displayName, isRequired }, label, boxes, state) {
  const swatch = createSvgElement(
    "svg",
    { viewBox: "0 0 1 1", "aria-hidden": true },
    createSvgElement("rect", { width: 1, height: 1, fill: getClassColor(label) }),
  );
  const topBox = boxes.find((box) => box.label === label);
  const score = topBox && state !== "not seen" ? `${topBox.score}%` : "";
  // Box labels show only the class name, so the legend gives both names.
  const notes = [displayName !== name && name, !isRequired && "optional"].filter(Boolean);
  return createElement(
    "li",
    { class: state ? "missing" : "" },
    swatch,
    createElement("span", {}, capitalizeText(displayName) + (notes.length ? ` (${notes.join(", ")})` : "")),
    createElement("b", {}, [state, score].filter(Boolean).join(", ") || EMPTY_VALUE),
  );
}

/**
 * @param {Report} report
 * @param {FrameDetails} frame
 */
function explainVerdict(report, frame) {
  if (frame.category === "standard") return "Every required structure is seen";
  if (frame.category === "recognized") return "No model checks the quality of this plane";
  if (frame.category === "no-plane") return "It counts neither for nor against an exam";
  const suffix = showsOtherPlane(report, frame) ? ". Its quality as that plane is not graded" : "";
  return capitalizeText(frame.reason) + suffix;
}

class FrameViewer {
  #report;
  #element = getElement("viewer");
  #canvas = getElement("frame-canvas");
  /** @type {FrameDetails | undefined} */
  #frame;
  /** @type {Box[]} */
  #boxes = [];
  #imageLayer = createSvgElement("g");
  #boxLayer = createSvgElement("g");
  #zoom = 1;
  /** The frame's point at the center of the canvas. */
  #centerXy = [0, 0];
  /** Canvas pixels per frame pixel. */
  #scale = 1;

  /** @param {Report} report */
  constructor(report) {
    this.#report = report;
    const canvas = this.#canvas;
    canvas.append(this.#imageLayer, this.#boxLayer);
    new ResizeObserver(() => this.#layOut()).observe(canvas.parentElement);
    getElement("show-boxes").addEventListener("input", () => this.#layOut());
    getElement("show-heatmap").addEventListener("input", () => this.#drawImageLayer());
    for (const button of this.#element.querySelectorAll("[data-zoom]")) {
      button.addEventListener("click", () => this.#zoomBy(ZOOM_FACTORS[button.dataset.zoom]));
    }
    canvas.addEventListener("keydown", (event) => this.#handleKeyDown(event));
    canvas.addEventListener("dblclick", (event) => this.#zoomBy(ZOOM_STEP, event));
    canvas.addEventListener("pointerdown", (event) => {
      // Only the primary button pans. A context menu would take the release of another.
      if (event.button === 0) canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) this.#panBy(event.movementX, event.movementY);
    });
    canvas.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
  }

  /**
   * Show a frame in `container`, or hide the viewer if there is none.
   * @param {HTMLElement} container
   * @param {FrameDetails} [frame]
   * @param {Exam} [exam] An exam to link to.
   */
  render(container, frame, exam) {
    if (this.#element.parentElement !== container) container.append(this.#element);
    this.#element.hidden = !frame;
    const examLink = getElement("viewer-exam");
    examLink.hidden = !exam;
    if (exam && frame) examLink.href = buildUrl({ view: "exam", exam: exam.study, image: frame.id, focus: "" });
    if (!frame || frame === this.#frame) return;

    this.#frame = frame;
    this.#boxes = this.#structures.length ? parseBoxes(frame.boxes) : [];
    this.#zoom = 1;
    this.#renderText();
    this.#drawImageLayer();
    this.#layOut();
  }

  scrollIntoView() {
    this.#canvas.scrollIntoView({ block: "nearest" });
  }

  get #structures() {
    return showsOtherPlane(this.#report, this.#frame) ? [] : this.#report.configs[this.#frame.configId].structures;
  }

  #renderText() {
    const frame = this.#frame;
    const config = this.#report.configs[frame.configId];
    const panePlanes = listDistinct(splitLines(frame.panePlanes));
    getElement("viewer-plane").textContent = formatFramePlane(this.#report, frame) || config.title;
    getElement("viewer-title").textContent = formatFrameName(frame);
    const badge = createBadge(VERDICT_LABELS[frame.category]);
    getElement("viewer-verdict").replaceChildren(badge, " ", explainVerdict(this.#report, frame));
    getElement("viewer-note").textContent = joinParts([
      panePlanes.length > 1 && `Split screen: ${panePlanes.join(" and ")}`,
      frame.quality !== null && `Quality ${formatScore(frame.quality)} of 100`,
      frame.planeScore !== null && `Plane confidence ${formatScore(frame.planeScore)}%`,
      this.#report.scannerNames[frame.scannerId],
      frame.date,
    ]);
    const states = parseStructureStates(frame.reason, splitLines(frame.missingStructures));
    const entries = this.#structures.map((structure, label) =>
      createLegendEntry(structure, label, this.#boxes, states.get(structure.displayName)),
    );
    getElement("legend").replaceChildren(...entries);
    getElement("overlay-toggles").hidden = !entries.length;
    getElement("legend-note").hidden = !entries.length;
  }

  #drawImageLayer() {
    const frame = this.#frame;
    const message = getElement("thumbnail-message");
    message.textContent = frame.thumbnailUrl ? "" : THUMBNAIL_NOT_DRAWN;
    this.#imageLayer.replaceChildren();
    if (frame.thumbnailUrl) {
      const image = this.#imageLayer.appendChild(createThumbnailImage(frame));
      image.addEventListener("error", () => {
        if (!image.isConnected) return;
        message.textContent = THUMBNAIL_DELETED;
        image.remove();
      });
    }
    if (getElement("show-heatmap").checked && this.#structures.length) {
      drawHeatmap(this.#imageLayer, frame.heatmap, this.#structures.length);
    }
  }

  /** Fit the frame's panes to the canvas, apply the zoom, and draw the boxes. */
  #layOut() {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    if (!this.#frame || !width) return;
    const bounds = computeBoundingRect(this.#frame.panes);
    const scale = this.#zoom * Math.min(width / bounds.width, height / bounds.height);
    const clampCenter = (center, start, length, canvasLength) => {
      const margin = Math.min(length, canvasLength / scale) / 2;
      return clampValue(center, start + margin, start + length - margin);
    };
    this.#scale = scale;
    this.#centerXy = [
      clampCenter(this.#centerXy[0], bounds.left, bounds.width, width),
      clampCenter(this.#centerXy[1], bounds.top, bounds.height, height),
    ];
    const offsetX = width / 2 - scale * this.#centerXy[0];
    const offsetY = height / 2 - scale * this.#centerXy[1];
    this.#canvas.setAttribute("viewBox", `0 0 ${width} ${height}`);
    this.#canvas.classList.toggle("zoomed", this.#zoom > 1);
    this.#imageLayer.setAttribute("transform", `translate(${offsetX} ${offsetY}) scale(${scale})`);

    const toCanvasRect = (rect) => ({
      left: offsetX + scale * rect.left,
      top: offsetY + scale * rect.top,
      width: scale * rect.width,
      height: scale * rect.height,
    });
    const visibleBoxes = getElement("show-boxes").checked ? this.#boxes : [];
    const canvasBoxes = visibleBoxes.map((box) => ({ ...box, rect: toCanvasRect(box.rect) }));
    const canvasRect = { left: 0, top: 0, width, height };
    this.#boxLayer.replaceChildren(...createBoxOverlay(canvasBoxes, this.#structures, canvasRect));
  }

  /**
   * @param {number} factor
   * @param {MouseEvent} [event] Its position stays fixed. By default, the center does.
   */
  #zoomBy(factor, event) {
    const zoom = clampValue(this.#zoom * factor, 1, MAX_ZOOM);
    if (event) {
      const { left, top, width, height } = this.#canvas.getBoundingClientRect();
      const offsetXy = [event.clientX - left - width / 2, event.clientY - top - height / 2];
      const shiftPerPixel = (1 - this.#zoom / zoom) / this.#scale;
      this.#centerXy = this.#centerXy.map((center, axis) => center + shiftPerPixel * offsetXy[axis]);
    }
    this.#zoom = zoom;
    this.#layOut();
  }

  /** @param {...number} offsetXy In canvas pixels. */
  #panBy(...offsetXy) {
    this.#centerXy = this.#centerXy.map((center, axis) => center - offsetXy[axis] / this.#scale);
    this.#layOut();
  }

  /** @param {WheelEvent} event */
  #handleWheel(event) {
    // Without Ctrl, the wheel scrolls the page. A touchpad's pinch sets `ctrlKey`.
    if (!event.ctrlKey) return;
    event.preventDefault();
    this.#zoomBy(2 ** (-event.deltaY / WHEEL_DOUBLING_PX), event);
  }

  /** @param {KeyboardEvent} event */
  #handleKeyDown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in ZOOM_FACTORS) {
      this.#zoomBy(ZOOM_FACTORS[event.key]);
    } else if (event.key in PAN_DIRECTIONS && this.#zoom > 1) {
      event.preventDefault();
      this.#panBy(...PAN_DIRECTIONS[event.key].map((direction) => PAN_STEP_PX * direction));
    }
  }
}
