"use strict";
// A cell holds its row's difference from each baseline, the default first, and last what to say of any other.
function showBaseline() {
  const name = byId("baseline").value;
  for (const cell of document.querySelectorAll(".comparison")) {
    const texts = [...cell.children];
    const shown = name ? (texts.find((text) => text.dataset.baseline === name) ?? texts.at(-1)) : texts[0];
    for (const text of texts) text.hidden = text !== shown;
  }
}

choose(byId("baseline"), place.get("baseline"));
byId("baseline").onchange = () => {
  showBaseline();
  remember({ baseline: byId("baseline").value });
};
showBaseline();
