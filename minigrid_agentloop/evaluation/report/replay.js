"use strict";
// Text from a model or a server is only ever set as textContent.
const episodeKey = ({ policy, level, seed, sample }) => `${policy}/${level}/${seed}/${sample}`;
const episodes = withChosen("episode", JSON.parse(byId("data").textContent), episodeKey);
const FILTERS = ["policy", "level", "outcome"];
// minigrid's indices, as the server's frames use them.
const COLORS = ["#f0524f", "#41c463", "#4d8df7", "#a56ef0", "#f2cf3a", "#a4acb5"];
const [WALL, FLOOR, DOOR, KEY, BALL, BOX, GOAL, LAVA] = [2, 3, 4, 5, 6, 7, 8, 9];
const [OPEN, LOCKED] = [0, 2];
let timer = null;

function drawThing(pen, kind, state) {
  const ring = (x, y, radius) => { pen.beginPath(); pen.arc(x, y, radius, 0, 2 * Math.PI); };
  if (kind === WALL || kind === LAVA) pen.fillStyle = kind === WALL ? "#5b6672" : "#ff7a1a";
  if (kind === FLOOR) pen.globalAlpha = 0.35;
  if ([WALL, LAVA, GOAL, FLOOR].includes(kind)) pen.fillRect(0.02, 0.02, 0.96, 0.96);
  if (kind === BALL) { ring(0.5, 0.5, 0.3); pen.fill(); }
  if (kind === BOX) { pen.strokeRect(0.2, 0.2, 0.6, 0.6); pen.fillRect(0.2, 0.42, 0.6, 0.07); }
  if (kind === KEY) {
    ring(0.5, 0.3, 0.13);
    pen.stroke();
    pen.fillRect(0.455, 0.43, 0.09, 0.42);
    pen.fillRect(0.5, 0.62, 0.18, 0.08);
    pen.fillRect(0.5, 0.77, 0.18, 0.08);
  }
  if (kind === DOOR) {
    if (state === OPEN) return pen.fillRect(0.82, 0.04, 0.14, 0.92);
    pen.strokeRect(0.1, 0.1, 0.8, 0.8);
    ring(0.7, 0.5, 0.07);
    pen.fill();
    if (state === LOCKED) { pen.globalAlpha = 0.45; pen.fillRect(0.1, 0.1, 0.8, 0.8); }
  }
}

function drawFrame({ width, cells, agent }) {
  const canvas = byId("grid"), pen = canvas.getContext("2d"), count = cells.length / 4;
  const tile = canvas.width / Math.max(width, count / width);
  canvas.height = (tile * count) / width;
  pen.lineWidth = 0.08;
  for (let cell = 0; cell < count; cell++) {
    const [kind, color, state, seen] = [...cells.slice(4 * cell, 4 * cell + 4)].map((digit) => parseInt(digit, 16));
    pen.setTransform(tile, 0, 0, tile, (cell % width) * tile, Math.floor(cell / width) * tile);
    pen.globalAlpha = 1;
    pen.fillStyle = "#0f141a";
    pen.fillRect(0, 0, 1.02, 1.02);
    pen.fillStyle = seen ? "#36424f" : "#19212a";
    pen.fillRect(0.02, 0.02, 0.96, 0.96);
    pen.fillStyle = pen.strokeStyle = COLORS[color];
    drawThing(pen, kind, state);
  }
  const [x, y, direction] = agent;
  pen.setTransform(tile, 0, 0, tile, (x + 0.5) * tile, (y + 0.5) * tile);
  pen.rotate((direction * Math.PI) / 2);
  pen.globalAlpha = 1;
  pen.fillStyle = "#ffffff";
  pen.fill(new Path2D("M0.36 0 L-0.3 0.3 L-0.16 0 L-0.3 -0.3 Z"));
}

function describeEnd({ outcome, error, reward, parts }) {
  if (error) return `none: ${error}`;
  const listed = Object.entries(parts).map(([name, value]) => `${name} ${value.toFixed(2)}`);
  return `${reward.toFixed(3)} for the episode, ending in ${outcome} (${listed.join(", ")})`;
}

function describePlay({ commands, readable, cut_off }) {
  const flaws = [!readable && "invalid action", cut_off && "the reply was cut off"].filter(Boolean);
  return (commands.join(", ") || "nothing") + (flaws.length ? ` (${flaws.join("; ")})` : "");
}

function describePosition({ turns, attempts }, number) {
  if (number === turns.length) return "the end";
  const { attempt } = turns[number];
  const own = turns.filter((turn) => turn.attempt === attempt);
  const position = `turn ${own.indexOf(turns[number]) + 1} of ${own.length}`;
  return attempts.length > 1 ? `attempt ${attempt + 1} of ${attempts.length}, ${position}` : position;
}

const chosenEpisode = () => episodes.find((episode) => episodeKey(episode) === byId("episode").value);

function showTurn() {
  const episode = chosenEpisode(), number = Number(byId("turn").value), turn = episode.turns[number];
  const attempt = episode.attempts.at(turn?.attempt ?? -1), picture = episode.pictures[number];
  const texts = {
    position: describePosition(episode, number),
    mission: attempt.mission,
    notebook: attempt.notebook,
    observation: turn ? turn.observation : episode.ending,
    reasoning: turn ? turn.reasoning : "",
    reply: turn ? turn.reply : "",
    probabilities: turn ? turn.probabilities : "",
    played: turn ? describePlay(turn) : "nothing more",
    reward: turn ? `${turn.reward.toFixed(3)} from the level` : describeEnd(episode),
  };
  if (turn && episode.has_pictures && !episode.frames) texts.observation += "\n[and a picture, which cannot be drawn again]";
  for (const [id, text] of Object.entries(texts)) byId(id).textContent = text;
  for (const part of document.querySelectorAll(".memory")) part.hidden = !texts.notebook;
  for (const part of document.querySelectorAll(".thought")) part.hidden = !texts.reasoning;
  for (const part of document.querySelectorAll(".choice")) part.hidden = !texts.probabilities;
  byId("observation").hidden = Boolean(picture) && !texts.observation;
  byId("picture").hidden = !picture;
  if (picture) byId("picture").src = `data:image/png;base64,${picture}`;
  byId("grid").hidden = !episode.frames;
  if (episode.frames) drawFrame(episode.frames[number]);
  if (!turn) pause();
}

function showEpisode(turn = 0) {
  pause();
  const episode = chosenEpisode();
  byId("player").hidden = !episode;
  byId("none").hidden = Boolean(episode);
  if (!episode) return;
  byId("turn").max = episode.turns.length;
  byId("turn").value = turn;
  showTurn();
}

function episodeLabel({ policy, level, seed, sample, outcome }) {
  return `${level}, seed ${seed}${sample ? `, sample ${sample + 1}` : ""}: ${outcome} (${policy})`;
}

function listEpisodes() {
  const matches = (episode) => FILTERS.every((key) => ["", episode[key]].includes(byId(key).value));
  const options = episodes.filter(matches).map((episode) => new Option(episodeLabel(episode), episodeKey(episode)));
  byId("episode").replaceChildren(...options);
}

function rememberReplay() {
  const values = Object.fromEntries([...FILTERS, "episode"].map((id) => [id, byId(id).value]));
  remember({ ...values, turn: Number(byId("turn").value) + 1 }, { episode: chosenEpisode() });
}

function step(turns) {
  byId("turn").value = Number(byId("turn").value) + turns;
  showTurn();
  rememberReplay();
}

function skip(count) {
  const list = byId("episode");
  if (!list.options[list.selectedIndex + count]) return;
  list.selectedIndex += count;
  list.onchange();
}

function pause() {
  timer = clearInterval(timer);
  byId("run").textContent = "Play";
  byId("run").classList.remove("busy");
}

for (const key of FILTERS) {
  const values = [...new Set(episodes.map((episode) => episode[key]))];
  byId(key).replaceChildren(new Option("any", ""), ...values.map((value) => new Option(value, value)));
  choose(byId(key), place.get(key));
  byId(key).onchange = () => {
    listEpisodes();
    byId("episode").onchange();
  };
}
byId("episode").onchange = () => {
  showEpisode();
  rememberReplay();
};
byId("turn").oninput = () => step(0);
byId("back").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("run").onclick = () => {
  if (timer) return pause();
  if (byId("turn").value === byId("turn").max) byId("turn").value = 0;
  timer = setInterval(step, 450, 1);
  byId("run").textContent = "Pause";
  byId("run").classList.add("busy");
  step(0);
};
const KEYS = { ArrowLeft: () => step(-1), ArrowRight: () => step(1), p: () => skip(-1), n: () => skip(1) };
document.onkeydown = (event) => {
  const action = KEYS[event.key];
  const isForAnother = event.altKey || event.ctrlKey || event.metaKey || event.target.matches("#group, #baseline");
  if (!action || isForAnother || byId("player").hidden) return;
  event.preventDefault(); // a list that has the focus would take the key too
  action();
};
listEpisodes();
showEpisode(choose(byId("episode"), place.get("episode")) ? Number(place.get("turn")) - 1 || 0 : 0);
