"use strict";
// The page is loaded again when its server has a newer one, but not under the reader's hands.
const shownVersion = document.currentScript.dataset.version;
const [POLL_MS, QUIET_MS] = [2000, 4000];
let touchedAt = 0;
onpointerdown = onkeydown = onwheel = () => void (touchedAt = Date.now());

async function poll() {
  const latest = await fetch("/version").then((answer) => answer.text()).catch(() => null);
  byId("offline").hidden = latest !== null;
  const isInUse = Date.now() - touchedAt < QUIET_MS || document.querySelector(".busy");
  if (latest && latest !== shownVersion && byId("follow").checked && !isInUse) location.reload();
  else setTimeout(poll, POLL_MS);
}

keepSwitch(byId("follow"), "checked", "change");
setTimeout(poll, POLL_MS);
