// CSV downloads, escaped as in csv_tables.py, so that a spreadsheet never evaluates a cell as a formula.

const FORMULA_PATTERN = /^\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|^[\t\r\n]/;
// Without it, Excel decodes the file with the local code page.
const BYTE_ORDER_MARK = "\ufeff";
const CSV_DECIMAL_DIGITS = 4;

/** @param {?(string | number)} value */
function formatCsvCell(value) {
  if (value === null) return "";
  if (typeof value === "number") return String(Number(value.toFixed(CSV_DECIMAL_DIGITS)));
  const text = FORMULA_PATTERN.test(value) ? `'${value}` : value;
  // A spreadsheet may split an unquoted string at a semicolon, and evaluate the remainder.
  return `"${text.replaceAll('"', '""')}"`;
}

/**
 * @template Row
 * @param {string} fileName
 * @param {Record<string, (row: Row) => ?(string | number)>} columns Each column's header and getter.
 * @param {Row[]} rows
 */
function downloadCsv(fileName, columns, rows) {
  const getters = Object.values(columns);
  const records = [Object.keys(columns), ...rows.map((row) => getters.map((getValue) => getValue(row)))];
  const lines = records.map((cells) => `${cells.map(formatCsvCell).join(",")}\r\n`);
  const url = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, lines.join("")], { type: "text/csv" }));
  createElement("a", { href: url, download: fileName }).click();
  URL.revokeObjectURL(url);
}
