// 95% confidence intervals. Each exam is one sample, since the images of one exam are correlated.

const NORMAL_QUANTILE = 1.959964;

/** @typedef {{value: ?number, low: ?number, high: ?number}} Estimate All from 0 to 1, or null if undefined. */

/** @param {number[]} values */
function computeMean(values) {
  return values.length ? values.reduce((sum, value) => sum + value) / values.length : null;
}

/**
 * Estimate a proportion, with its Wilson score interval.
 * @param {number} count
 * @param {number} total
 * @returns {Estimate}
 */
function estimateProportion(count, total) {
  if (!total) return { value: null, low: null, high: null };
  const zSquared = NORMAL_QUANTILE ** 2;
  const center = (count + zSquared / 2) / (total + zSquared);
  const margin = (NORMAL_QUANTILE * Math.sqrt((count * (total - count)) / total + zSquared / 4)) / (total + zSquared);
  return { value: count / total, low: Math.max(0, center - margin), high: Math.min(1, center + margin) };
}

/**
 * Estimate a mean, with its Student's t interval.
 * @param {number[]} values From 0 to 1.
 * @param {number[]} tQuantiles The 97.5% quantiles for 1, 2, ... degrees of freedom.
 * @returns {Estimate}
 */
function estimateMean(values, tQuantiles) {
  const mean = computeMean(values);
  const degreesOfFreedom = values.length - 1;
  if (degreesOfFreedom < 1) return { value: mean, low: null, high: null };
  const variance = values.reduce((sum, value) => sum + (value - mean) ** 2, 0) / degreesOfFreedom;
  const quantile = tQuantiles[degreesOfFreedom - 1] ?? tQuantiles.at(-1);
  const margin = quantile * Math.sqrt(variance / values.length);
  return { value: mean, low: Math.max(0, mean - margin), high: Math.min(1, mean + margin) };
}
