// DOM builders that the other scripts share.
// Data enters the page only as text nodes and attribute values, never as markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** @typedef {Record<string, string | number | boolean>} Attributes */

/** @param {string} id */
function getElement(id) {
  return document.getElementById(id);
}

/**
 * @param {Element} element
 * @param {Attributes} attributes
 * @param {(Node | string)[]} children
 */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

/**
 * @param {string} tagName
 * @param {Attributes} [attributes]
 * @param {...(Node | string)} children
 * @returns {HTMLElement}
 */
function createElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElement(tagName), attributes, children);
}

/**
 * @param {string} tagName
 * @param {Attributes} [attributes]
 * @param {...(Node | string)} children
 * @returns {SVGElement}
 */
function createSvgElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tagName), attributes, children);
}

/**
 * @param {"th" | "td"} cellTagName
 * @param {(Node | string)[]} cells
 */
function createTableRow(cellTagName, cells) {
  return createElement("tr", {}, ...cells.map((cell) => createElement(cellTagName, {}, cell)));
}

/**
 * Create a table inside a scrolling container.
 * @param {string[]} headers
 * @param {(Node | string)[][]} rows
 */
function createTable(headers, rows) {
  const head = createElement("thead", {}, createTableRow("th", headers));
  const body = createElement("tbody", {}, ...rows.map((cells) => createTableRow("td", cells)));
  return createElement("div", { class: "scroll" }, createElement("table", {}, head, body));
}

/** @param {string} text */
function createNote(text) {
  return createElement("p", { class: "muted" }, text);
}

/**
 * Create a line of secondary text.
 * @param {string} text
 */
function createCaption(text) {
  return createElement("small", { class: "muted" }, text);
}

/**
 * Create a badge that shows a state by symbol and text as well as by color.
 * @param {{className: string, symbol: string, text: string}} label
 */
function createBadge({ className, symbol, text }) {
  return createElement("span", { class: `badge ${className}` }, `${symbol} ${text}`);
}

/**
 * Replace an element's children. Unlike spread arguments, this works for any number of them.
 * @param {Element} parent
 * @param {Node[]} children
 */
function replaceAllChildren(parent, children) {
  const fragment = new DocumentFragment();
  for (const child of children) {
    fragment.append(child);
  }
  parent.replaceChildren(fragment);
}
