// Creating elements and formatting values. Names in the data are users' text, so nothing here parses HTML.

const getElement = (id) => document.getElementById(id);

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function createSvgElement(tagName, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

const formatNumber = new Intl.NumberFormat("en").format;
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatTime = (time) => time && `${time.slice(0, 16).replace("T", " ")} UTC`;
const joinParts = (...parts) => parts.filter(Boolean).join(" · ");
const getDistinct = (values) => [...new Set(values)].filter((value) => value !== undefined);
const countWhere = (items, predicate) => items.reduce((count, item) => count + Boolean(predicate(item)), 0);
