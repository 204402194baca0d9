"use strict";
// The reader's place is in the URL's fragment, so that it outlasts a reload and can be sent to somebody.
const byId = (id) => document.getElementById(id);
const place = new URLSearchParams(location.hash.slice(1));
onhashchange = () => location.reload();

// `items` go into the tab's history: a page holds only some episodes and groups, and a newer one may hold others.
function remember(values, items = {}) {
  for (const [name, value] of Object.entries(values)) {
    if (value === "") place.delete(name);
    else place.set(name, value);
  }
  history.replaceState({ ...history.state, ...items }, "", `#${place}`);
}

function withChosen(name, items, keyOf) {
  const chosen = history.state?.[name];
  return chosen && !items.some((item) => keyOf(item) === keyOf(chosen)) ? [...items, chosen] : items;
}

// Return whether the list has that value.
function choose(list, value) {
  const isThere = [...list.options].some((option) => option.value === value);
  if (isThere) list.value = value;
  return isThere;
}

function keepSwitch(element, property, event) {
  const atFirst = element[property];
  if (place.has(element.id)) element[property] = place.get(element.id) === "true";
  element.addEventListener(event, () => remember({ [element.id]: element[property] === atFirst ? "" : element[property] }));
}
