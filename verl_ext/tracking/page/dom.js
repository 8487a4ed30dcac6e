// Building the page. Data only ever enters it as text nodes.

const byId = (id) => document.getElementById(id);

// Children that are false, null or empty are left out.
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter(Boolean));
  return node;
}

function swatch(color) {
  const node = element("span", "swatch");
  node.style.background = color;
  return node;
}

// Offers [value, label] pairs, and returns the value chosen: `wanted` if it is on offer, else `fallback`.
function fillMenu(id, options, wanted, fallback = options[0]?.[0]) {
  const menu = byId(id);
  menu.replaceChildren(...options.map(([value, label = value]) => new Option(label, value)));
  menu.value = options.some(([value]) => String(value) === wanted) ? wanted : fallback;
  return menu.value;
}

// Whether the text holds every word of the query, in any order and case.
const hasWords = (text, query) => query.toLowerCase().split(/\s+/).every((word) => text.toLowerCase().includes(word));
