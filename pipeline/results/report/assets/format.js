// Text formatters, and the wording of each status, verdict and plane state.

const EMPTY_VALUE = "–";
const NOT_RECORDED = "Not recorded";

// Each of these tables is ordered from worst to best.
const STATUS_LABELS = {
  incomplete: { className: "non-standard", symbol: "✕", text: "Incomplete" },
  review: { className: "review", symbol: "?", text: "Review" },
  "not-audited": { className: "neutral", symbol: "–", text: "Not audited" },
  complete: { className: "standard", symbol: "✓", text: "Complete" },
};
const VERDICT_LABELS = {
  "non-standard": { className: "non-standard", symbol: "!", text: "Non-standard" },
  review: { className: "review", symbol: "?", text: "Review" },
  standard: { className: "standard", symbol: "✓", text: "Standard" },
  recognized: { className: "recognized", symbol: "✓", text: "Recognized, not graded" },
  "no-plane": { className: "neutral", symbol: "–", text: "Not a standard plane" },
};
const ABSENT_LABEL = { className: "absent", symbol: "✕", text: "No image" };

const PLANE_DISPLAY_NAMES = { "brain-other": "Other brain view", other: "Other view" };
const DATE_TIME_FORMAT = new Intl.DateTimeFormat("en-GB", {
  day: "numeric",
  month: "short",
  year: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  timeZoneName: "short",
});
const MONTH_FORMAT = new Intl.DateTimeFormat("en-GB", { month: "long", year: "numeric", timeZone: "UTC" });
const INTEGER_FORMAT = new Intl.NumberFormat("en");

/** Alphabetical order, in which "a9" precedes "A10", and "Á" precedes "B". */
const compareTexts = new Intl.Collator("en", { numeric: true }).compare;

/** @param {number} value */
function formatInteger(value) {
  return INTEGER_FORMAT.format(value);
}

/**
 * Format a count with its noun: "1 exam", "1,200 exams".
 * @param {number} count
 * @param {string} noun Singular form.
 */
function formatCount(count, noun) {
  const suffix = count === 1 ? "" : "s";
  return `${formatInteger(count)} ${noun}${suffix}`;
}

/**
 * Format a ratio as an integer percentage, or as a dash if `total` is 0. Only all is 100%, and only none is 0%.
 * @param {number} count
 * @param {number} total
 */
function formatPercent(count, total) {
  if (!total) return EMPTY_VALUE;
  const percent = Math.round((100 * count) / total);
  if (percent === 100 && count < total) return ">99%";
  if (percent === 0 && count > 0) return "<1%";
  return `${percent}%`;
}

/**
 * Format a value from 0 to 1 on the scale from 0 to 100.
 * @param {?number} score
 */
function formatScore(score) {
  return score === null ? EMPTY_VALUE : String(Math.round(100 * score));
}

/** @param {string} text */
function capitalizeText(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** @param {string} plane */
function formatPlane(plane) {
  return PLANE_DISPLAY_NAMES[plane] ?? capitalizeText(plane);
}

/** @param {string} month As YYYY-MM. */
function formatMonth(month) {
  const time = Date.parse(`${month}-01`);
  return Number.isNaN(time) ? month : MONTH_FORMAT.format(time);
}

/** @param {(string | false | null)[]} parts Empty ones are omitted. */
function joinParts(parts) {
  return parts.filter(Boolean).join(" · ");
}

/** @param {string} text */
function splitLines(text) {
  return text ? text.split("\n") : [];
}
