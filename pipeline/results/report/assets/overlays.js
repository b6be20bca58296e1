// The boxes, labels and heatmap that the viewer draws over a thumbnail.

/** @typedef {{left: number, top: number, width: number, height: number}} Rect */
/** @typedef {{rect: Rect, score: number, label: number, isCounted: boolean}} Box `score` is a percentage. */

const CLASS_COLORS = [
  "#ff6b6b", "#4dabf7", "#ffa94d", "#38d9a9", "#ffe066", "#f783ac", "#a9e34b", "#b197fc", "#99e9f2",
];
const VALUES_PER_BOX = 7;
const VALUES_PER_HEATMAP_BOX = 6;
// T³A's Gaussian kernel has a standard deviation of 0.2 box sides, and is drawn out to 3 standard deviations.
const KERNEL_RADIUS_IN_SIGMAS = 3;
const KERNEL_RADIUS_IN_BOX_SIDES = 0.6;
const GRADIENT_SEGMENT_COUNT = 8;
// Must agree with .box-label in site.css.
const LABEL_FONT = "600 12px system-ui, sans-serif";
const LABEL_HEIGHT_PX = 16;
const LABEL_PADDING_PX = 3;
const LABEL_GAP_PX = 1;
const LABEL_SEARCH_STEP_PX = 8;

const textMeasurer = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: LABEL_FONT });

/** @param {number} label */
function getClassColor(label) {
  return CLASS_COLORS[label % CLASS_COLORS.length];
}

/**
 * Split a comma-separated list into groups of `groupSize` numbers.
 * @param {string} text
 * @param {number} groupSize
 */
function parseNumberGroups(text, groupSize) {
  const values = text ? text.split(",").map(Number) : [];
  const getGroup = (_, index) => values.slice(index * groupSize, (index + 1) * groupSize);
  return Array.from({ length: values.length / groupSize }, getGroup);
}

/**
 * @param {string} text
 * @returns {Box[]} In descending order of score, in frame pixels.
 */
function parseBoxes(text) {
  const boxes = parseNumberGroups(text, VALUES_PER_BOX).map(([left, top, right, bottom, score, label, isCounted]) => {
    const rect = { left, top, width: right - left, height: bottom - top };
    return { rect, score, label, isCounted: Boolean(isCounted) };
  });
  return boxes.sort((first, second) => second.score - first.score);
}

/**
 * @param {Rect} first
 * @param {Rect} second
 * @param {number} [gap] Rectangles that are closer than this count as overlapping.
 */
function isOverlapping(first, second, gap = 0) {
  return (
    first.left < second.left + second.width + gap &&
    second.left < first.left + first.width + gap &&
    first.top < second.top + second.height + gap &&
    second.top < first.top + first.height + gap
  );
}

/**
 * Return the point of `rect` that is nearest to the center of `target`.
 * @param {Rect} rect
 * @param {Rect} target
 */
function findNearestPoint(rect, target) {
  return [
    clampValue(target.left + target.width / 2, rect.left, rect.left + rect.width),
    clampValue(target.top + target.height / 2, rect.top, rect.top + rect.height),
  ];
}

/**
 * Yield positions for a label: at the box's corners, and then on rings of growing radius around it.
 * @param {Rect} box
 * @param {number} labelWidth
 * @param {number} maxDistance
 * @returns {Generator<[left: number, top: number]>}
 */
function* generateLabelPositions({ left, top, width, height }, labelWidth, maxDistance) {
  for (let distance = 0; distance < maxDistance; distance += LABEL_SEARCH_STEP_PX) {
    const rows = [top - LABEL_HEIGHT_PX - distance, top + height + distance];
    const columns = [left - labelWidth - distance, left + width + distance];
    for (const y of rows) yield* [[left, y], [left + width - labelWidth, y]];
    for (const x of columns) yield* [[x, top], [x, top + height - LABEL_HEIGHT_PX]];
    for (const y of rows) yield* columns.map((x) => [x, y]);
  }
}

/**
 * Return the first position on the canvas where a label overlaps no other, or undefined if there is none.
 * @param {Rect} box
 * @param {number} width Of the label.
 * @param {Rect} canvasRect
 * @param {Rect[]} labelRects The labels so far.
 */
function findLabelRect(box, width, canvasRect, labelRects) {
  for (const [left, top] of generateLabelPositions(box, width, canvasRect.width)) {
    const rect = {
      left: clampValue(left, 0, canvasRect.width - width),
      top: clampValue(top, 0, canvasRect.height - LABEL_HEIGHT_PX),
      width,
      height: LABEL_HEIGHT_PX,
    };
    if (!labelRects.some((other) => isOverlapping(rect, other, LABEL_GAP_PX))) return rect;
  }
}

/**
 * @param {Rect} rect
 * @param {Attributes} attributes
 */
function createSvgRect({ left, top, width, height }, attributes) {
  return createSvgElement("rect", { x: left, y: top, width, height, ...attributes });
}

/**
 * @param {Box[]} boxes In canvas pixels, so that labels have one size at every zoom.
 * @param {Structure[]} structures
 * @param {Rect} canvasRect
 * @returns {SVGElement[]}
 */
function createBoxOverlay(boxes, structures, canvasRect) {
  const outlines = [];
  const labels = [];
  const labelRects = [];
  for (const { rect, label, isCounted } of boxes.filter((box) => isOverlapping(box.rect, canvasRect))) {
    const { name } = structures[label];
    const color = getClassColor(label);
    outlines.push(createSvgRect(rect, { class: isCounted ? "box" : "box low-confidence", stroke: color }));
    const labelWidth = textMeasurer.measureText(name).width + 2 * LABEL_PADDING_PX;
    const labelRect = findLabelRect(rect, labelWidth, canvasRect, labelRects);
    if (!labelRect) continue;
    labelRects.push(labelRect);
    const leaderLine = `M${findNearestPoint(rect, labelRect)}L${findNearestPoint(labelRect, rect)}`;
    if (!isOverlapping(rect, labelRect, LABEL_GAP_PX)) {
      outlines.push(createSvgElement("path", { d: leaderLine, stroke: color }));
    }
    const textPosition = { x: labelRect.left + LABEL_PADDING_PX, y: labelRect.top + LABEL_HEIGHT_PX / 2 };
    const text = createSvgElement("text", { ...textPosition, fill: color }, name);
    labels.push(createSvgElement("g", { class: "box-label" }, createSvgRect(labelRect, { rx: 2 }), text));
  }
  return [...outlines, ...labels];
}

/** @param {number} label */
function createGaussianGradient(label) {
  const gradient = createSvgElement("radialGradient", { id: `kernel-${label}` });
  for (let stopIndex = 0; stopIndex <= GRADIENT_SEGMENT_COUNT; stopIndex += 1) {
    const offset = stopIndex / GRADIENT_SEGMENT_COUNT;
    const opacity = Math.exp(-0.5 * (KERNEL_RADIUS_IN_SIGMAS * offset) ** 2);
    gradient.append(createSvgElement("stop", { offset, "stop-color": getClassColor(label), "stop-opacity": opacity }));
  }
  return gradient;
}

/**
 * @param {SVGElement} canvas
 * @param {string} heatmap Comma-separated groups of x0, y0, x1, y1, weight, label.
 * @param {number} classCount
 */
function drawHeatmap(canvas, heatmap, classCount) {
  for (let label = 0; label < classCount; label += 1) {
    canvas.append(createGaussianGradient(label));
  }
  for (const [x0, y0, x1, y1, weight, label] of parseNumberGroups(heatmap, VALUES_PER_HEATMAP_BOX)) {
    const kernel = createSvgElement("ellipse", {
      class: "heatmap-kernel",
      cx: (x0 + x1) / 2,
      cy: (y0 + y1) / 2,
      rx: KERNEL_RADIUS_IN_BOX_SIDES * (x1 - x0),
      ry: KERNEL_RADIUS_IN_BOX_SIDES * (y1 - y0),
      opacity: weight,
      fill: `url(#kernel-${label})`,
    });
    canvas.append(kernel);
  }
}
