"use strict";
// One training group, with its episodes side by side. Text from a model is only ever set as textContent.
const groupKey = ({ run, step, seed, imitation }) => [run, step, seed, ...(imitation ? [imitation] : [])].join("/");
const groups = withChosen("group", JSON.parse(byId("group-data").textContent), groupKey);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// The fewest decimals, from 2 to 6, at which values that differ also read differently.
function decimalsFor(values) {
  const distinct = (decimals) => new Set(values.map((value) => Number(value.toFixed(decimals)))).size;
  return [2, 3, 4, 5].find((decimals) => distinct(decimals) === distinct(6)) ?? 6;
}

// A stretch is a run of tokens that are all trained, which is a reply, or all not.
function stretchesOf({ ids, texts, advantages }) {
  const stretches = [];
  ids.forEach((id, place) => {
    const trained = advantages[place] !== null;
    if (stretches.at(-1)?.trained !== trained) stretches.push({ trained, tokens: [] });
    stretches.at(-1).tokens.push({ id, text: texts[place], advantage: advantages[place] });
  });
  return stretches;
}

function showToken({ id, text, advantage }) {
  const title = advantage === null ? `id ${id}, not trained` : `id ${id}, advantage ${advantage}`;
  return Object.assign(element("span", "token", text.replaceAll("\n", "\u21b5\n")), { title });
}

const meanAdvantage = ({ tokens }) => tokens.reduce((sum, token) => sum + token.advantage, 0) / tokens.length;

function showStretch(stretch, decimals) {
  const { trained, tokens } = stretch;
  const text = byId("tokens").checked ? tokens.map(showToken) : [tokens.map((token) => token.text).join("")];
  if (!trained) return element("div", "read", ...text);
  const mean = meanAdvantage(stretch);
  const advantage = element("b", "advantage", (mean > 0 ? "+" : "") + mean.toFixed(decimals));
  return element("div", `said ${mean > 0 ? "up" : mean < 0 ? "down" : ""}`, advantage, ...text);
}

function showMember({ reward, stop_reason, error, sequences, left_out }, decimals, role) {
  const heading = error ? `Error: ${error}` : `Reward ${(reward ?? 0).toFixed(decimals.reward)}, ${stop_reason.replace("_", " ")}`;
  const showSequence = (sequence) => stretchesOf(sequence).map((stretch) => showStretch(stretch, decimals.advantage));
  const shown = sequences.map((sequence) => element("div", "sequence", ...showSequence(sequence)));
  const rest = left_out ? [element("p", "note", `Sequences that are left out: ${left_out}`)] : [];
  return element("div", "member", element("h3", "", role + heading), ...shown, ...rest);
}

const chosenGroup = () => groups[byId("group").selectedIndex];

function showGroup() {
  const { episodes, imitation } = chosenGroup();
  const roles = imitation ? ["Played. ", `Imitated by ${imitation}. `] : [];
  const replies = episodes.flatMap(({ sequences }) => sequences.flatMap(stretchesOf)).filter(({ trained }) => trained);
  const decimals = {
    reward: decimalsFor(episodes.filter(({ error }) => !error).map(({ reward }) => reward ?? 0)),
    advantage: decimalsFor([0, Math.max(0, ...replies.map((reply) => Math.abs(meanAdvantage(reply)))) / 10]),
  };
  byId("members").replaceChildren(...episodes.map((episode, at) => showMember(episode, decimals, roles[at] ?? "")));
}

const groupLabel = ({ run, step, level, seed, imitation }) =>
  `${run}, step ${step}: ${level}, seed ${seed}${imitation ? `, ${imitation}` : ""}`;
byId("group").append(...groups.map((group) => new Option(groupLabel(group), groupKey(group))));
choose(byId("group"), place.get("group"));
keepSwitch(byId("tokens"), "checked", "change");
byId("group").onchange = byId("tokens").onchange = () => {
  showGroup();
  remember({ group: byId("group").value }, { group: chosenGroup() });
};
showGroup();
