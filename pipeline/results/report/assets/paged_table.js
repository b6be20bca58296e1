// A sortable table with one selected row. On screen only that row's page is in the DOM; in print, every row is.

let isPrinting = false;

/** @typedef {Record<string, (row: any) => string | number>} SortKeys By column. The first is the default. */

/**
 * Parse a `sort` parameter. An unknown column is the default one.
 * @param {string | undefined} sort
 * @param {SortKeys} sortKeys
 */
function parseSort(sort = "", sortKeys) {
  const isDescending = sort.startsWith("-");
  const column = isDescending ? sort.slice(1) : sort;
  if (Object.hasOwn(sortKeys, column)) return { column, isDescending };
  return { column: Object.keys(sortKeys)[0], isDescending: false };
}

/**
 * Sort by a column. Rows with an empty key are last in both directions, and ties keep their order.
 * @template Row
 * @param {Row[]} rows
 * @param {string | undefined} sort
 * @param {SortKeys} sortKeys
 */
function sortRows(rows, sort, sortKeys) {
  const { column, isDescending } = parseSort(sort, sortKeys);
  const sign = isDescending ? -1 : 1;
  const entries = rows.map((row) => ({ row, key: sortKeys[column](row) ?? "" }));
  entries.sort(({ key: first }, { key: second }) => {
    if (first === second) return 0;
    if (first === "" || second === "") return first === "" ? 1 : -1;
    return sign * (typeof first === "string" ? compareTexts(first, second) : first - second);
  });
  return entries.map((entry) => entry.row);
}

/**
 * Compare exact qualities, lowest first. Rows without one are last.
 * @param {{quality: ?number}} first
 * @param {{quality: ?number}} second
 */
function compareQualities(first, second) {
  return (first.quality ?? Number.MAX_VALUE) - (second.quality ?? Number.MAX_VALUE);
}

class PagedTable {
  #options;
  #rows = [];
  #selectedIndex = 0;
  #sort;

  /**
   * @param {object} options
   * @param {HTMLTableElement} options.table
   * @param {HTMLElement} options.pager
   * @param {number} options.pageSize
   * @param {string} options.sortParameter The state's parameter that holds the sort order.
   * @param {SortKeys} options.sortKeys
   * @param {string} options.selectionParameter The state's parameter that holds the selected row's id.
   * @param {(row: any) => string} options.getId
   * @param {() => void} [options.onSelect] Called after the user has selected a row.
   * @param {(row: any, target?: Element) => void} [options.onActivate] Called on a click, or on Enter.
   */
  constructor(options) {
    this.#options = options;
    const { table, pager, pageSize } = options;
    table.tHead.addEventListener("click", (event) => this.#handleHeaderClick(event));
    table.tBodies[0].addEventListener("click", (event) => this.#handleRowClick(event));
    table.tBodies[0].addEventListener("keydown", (event) => this.#handleKeyDown(event));
    pager.querySelector(".previous").addEventListener("click", () => this.#selectRow(this.#pageStart - pageSize));
    pager.querySelector(".next").addEventListener("click", () => this.#selectRow(this.#pageStart + pageSize));
  }

  get selectedRow() {
    return this.#rows[this.#selectedIndex];
  }

  get #pageStart() {
    return this.#selectedIndex - (this.#selectedIndex % this.#options.pageSize);
  }

  /**
   * @param {any[]} rows Filtered and sorted.
   * @param {State} state
   * @param {(row: any) => HTMLElement[]} createCells
   */
  render(rows, state, createCells) {
    const { table, pager, pageSize, getId, selectionParameter, sortParameter, sortKeys } = this.#options;
    this.#rows = rows;
    this.#selectedIndex = Math.max(0, rows.findIndex((row) => getId(row) === state[selectionParameter]));
    this.#sort = parseSort(state[sortParameter], sortKeys);
    const start = isPrinting ? 0 : this.#pageStart;
    const end = isPrinting ? rows.length : Math.min(start + pageSize, rows.length);
    const rowElements = rows.slice(start, end).map((row, offset) => {
      const isSelected = start + offset === this.#selectedIndex;
      const attributes = { tabindex: isSelected ? 0 : -1, "aria-current": isSelected, "data-index": start + offset };
      return createElement("tr", attributes, ...createCells(row));
    });
    const hadFocus = table.tBodies[0].contains(document.activeElement);
    replaceAllChildren(table.tBodies[0], rowElements);
    if (hadFocus) this.focusSelectedRow();

    const direction = this.#sort.isDescending ? "descending" : "ascending";
    for (const button of table.tHead.querySelectorAll("[data-sort]")) {
      button.parentElement.ariaSort = button.dataset.sort === this.#sort.column ? direction : null;
    }
    table.hidden = !rows.length;
    pager.hidden = !rows.length;
    const range = `${formatInteger(start + 1)}–${formatInteger(end)}`;
    pager.querySelector(".count").textContent = `${range} of ${formatInteger(rows.length)}`;
    pager.querySelector(".previous").disabled = start === 0;
    pager.querySelector(".next").disabled = end === rows.length;
  }

  focusSelectedRow() {
    this.#options.table.querySelector('[aria-current="true"]')?.focus();
  }

  /** @param {number} index Clamped to the range of the rows. */
  #selectRow(index) {
    const { selectionParameter, getId, onSelect } = this.#options;
    const row = this.#rows[clampValue(index, 0, this.#rows.length - 1)];
    updateState({ [selectionParameter]: getId(row) }, { replace: true });
    onSelect?.();
  }

  /** @param {MouseEvent} event */
  #handleHeaderClick({ target }) {
    const column = target.closest("[data-sort]")?.dataset.sort;
    if (!column) return;
    const isDescending = column === this.#sort.column && !this.#sort.isDescending;
    updateState({ ...CLEARED_SELECTION, [this.#options.sortParameter]: isDescending ? `-${column}` : column });
  }

  /** @param {MouseEvent} event */
  #handleRowClick(event) {
    const opensNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
    // Dragging over an accession number selects it for copying.
    if (opensNewTab || !getSelection().isCollapsed) return;
    event.preventDefault();
    this.#selectRow(Number(event.target.closest("tr").dataset.index));
    this.#options.onActivate?.(this.selectedRow, event.target);
  }

  /** @param {KeyboardEvent} event */
  #handleKeyDown(event) {
    const { pageSize, onActivate } = this.#options;
    const offsets = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: pageSize,
      PageUp: -pageSize,
      End: Infinity,
      Home: -Infinity,
    };
    if (event.key !== "Enter" && !(event.key in offsets)) return;
    event.preventDefault();
    this.#selectRow(this.#selectedIndex + (offsets[event.key] ?? 0));
    if (event.key === "Enter") onActivate?.(this.selectedRow);
  }
}
