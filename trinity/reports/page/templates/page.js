"use strict";

// Whatever a task or a model wrote is only ever set as text.
function element(tag, className, text) {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text ?? "";
  return made;
}

function setUp(viewer) {
  const [task, filter] = viewer.querySelectorAll("select");
  const [previous, next] = viewer.querySelectorAll("button");
  const parsed = new Map();
  let place = 0;

  function data(script) {
    if (!parsed.has(script)) parsed.set(script, JSON.parse(script.textContent));
    return parsed.get(script);
  }

  function picture(name) {
    const url = data(viewer.querySelector(".images"))[name];
    if (!url) return element("p", "aside", "(This image is left out, to keep the page small.)");
    return Object.assign(document.createElement("img"), { src: url, alt: "What the agent saw" });
  }

  function side(episode, arm) {
    const column = element("div", "card");
    const title = element("h3", "", ["Bare ", "Trained "][arm]);
    title.append(element("span", episode.won ? "tag better" : "tag worse", episode.won ? "won" : "lost"));
    column.append(title);
    for (const step of episode.steps) {
      column.append(...step.images.map(picture), element("p", "seen", step.text));
      for (const [module, text] of step.notes ?? []) column.append(element("p", "note", `${module}: ${text}`));
      if (step.action) column.append(element("p", "action", step.action));
      if (step.feedback) column.append(element("p", "aside", step.feedback));
    }
    column.append(element("p", "aside", `End: ${episode.reason}.`));
    return column;
  }

  function show(wanted) {
    const all = data(viewer.querySelectorAll(".pairs")[task.selectedIndex]);
    const pairs = all.filter(([bare, trained]) => !filter.value || filter.value === `${+bare.won}${+trained.won}`);
    place = wanted;
    previous.disabled = place === 0;
    next.disabled = place >= pairs.length - 1;
    viewer.querySelector("output").textContent = pairs.length ? `${place + 1} of ${pairs.length}` : "No such case";
    viewer.querySelector(".sides").replaceChildren(...(pairs[place] ?? []).map(side));
  }

  task.onchange = filter.onchange = () => show(0);
  previous.onclick = () => show(place - 1);
  next.onclick = () => show(place + 1);
  show(0);
}

document.querySelectorAll(".viewer").forEach(setUp);
