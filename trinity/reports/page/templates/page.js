"use strict";

const ROWS = 8;
const GROUPS = 200;
const FILTERS = {
  "": () => true,
  lost: ({ base, trained }) => base < 1 && trained < 1,
  worse: ({ base, trained }) => trained < base,
  better: ({ base, trained }) => trained > base,
  won: ({ base, trained }) => base === 1 && trained === 1,
};
const SPEAKERS = {
  system: "System prompt", user: "User", environment: "Environment", tool: "Tool result", agent: "Agent",
  call: "Agent calls a tool", problem: "No valid action", feedback: "Feedback", output: "Output",
  notes: "notes", vetoes: "vetoes a reply", overruled: "vetoes in vain", edits: "edits",
};

// Whatever a task or a model wrote is only ever set as text.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const parsed = new Map();

function data(script) {
  if (!parsed.has(script)) parsed.set(script, JSON.parse(script.textContent));
  return parsed.get(script);
}

function picture(url) {
  if (!url) return element("p", "aside", "(This image is left out, to keep the page small.)");
  return Object.assign(document.createElement("img"), { src: url, alt: "What the agent saw" });
}

// `urlOf` finds an image by its hash, and `linkTo` a module's card by its name.
function side({ result, reason, turns }, title, urlOf, linkTo = (name) => name) {
  function bubble({ who, text, images = [], module }) {
    const body = element("div", "said", ...images.map(urlOf).map(picture), text);
    if (who === "system") return element("details", "turn system", element("summary", "", SPEAKERS[who]), body);
    const speaker = module ? ["Module ", linkTo(module), ` ${SPEAKERS[who]}`] : [SPEAKERS[who]];
    return element("div", `turn ${module ? "note" : who}`, element("small", "", ...speaker), body);
  }

  const tag = element("span", `tag ${{ won: "better", lost: "worse" }[result] ?? ""}`, result);
  const ending = element("p", "aside", `End: ${reason}.`);
  return element("div", "card", element("h3", "", `${title} `, tag), ...turns.map(bubble), ending);
}

// A world's episodes, each beside a real one. All but the first pair are folded.
function showSamples(box) {
  const { world, real, images } = data(box.querySelector("script"));
  const [first, ...rest] = world.map((episode, place) => element("div", "sides",
    side(episode, "In this world", (name) => images[name]),
    real[place] ? side(real[place], "A real case, before training", (name) => images[name]) : ""));
  box.append(first ?? "", rest.length ? element("details", "", element("summary", "", "More episodes"), ...rest) : "");
}

function setUp(viewer) {
  const main = viewer.closest("main");
  const controls = Object.fromEntries([...viewer.querySelectorAll("[name]")].map((each) => [each.name, each]));
  const [previous, next] = viewer.querySelectorAll(".pager button");
  const [tasks, scripts] = [data(viewer.querySelector(".index")), viewer.querySelectorAll(".pairs")];
  const all = tasks.flatMap(([task, cases], script) => cases.map(([id, base, trained, label, loss, modules], place) =>
    ({ task, id, base, trained, label, loss, modules, details: () => data(scripts[script])[place] })));
  for (const option of controls.show.options) option.dataset.label = option.text;
  let shown = all;
  let place = 0;

  function moduleLink(name, task) {
    const cards = [...main.querySelectorAll(".change")].filter((card) => card.dataset.name === name);
    const card = cards.find((each) => [...each.querySelectorAll("[data-task]")].some((link) => link.dataset.task === task));
    return card ? Object.assign(element("a", "", name), { href: `#${card.id}` }) : name;
  }

  function row(each, number) {
    const [kind, text] = FILTERS.better(each) ? ["better", "made better"] : FILTERS.worse(each) ? ["worse", "made worse"]
      : ["", FILTERS.won(each) ? "always won" : "still lost"];
    const label = element("span", "label", tasks.length > 1 ? `${each.task}: ${each.label}` : each.label);
    const button = element("button", "", element("code", "", each.id), element("span", `tag ${kind}`, text), label);
    button.setAttribute("aria-current", number === place);
    button.onclick = () => {
      asNewPage(() => show(number));
      viewer.querySelector("[aria-current=true]").focus();
    };
    return element("li", "", button);
  }

  function show(wanted) {
    place = wanted;
    const first = place - (place % ROWS);
    const rows = shown.slice(first, first + ROWS).map((each, offset) => row(each, first + offset));
    viewer.querySelector(".cases").replaceChildren(...rows);
    previous.disabled = place === 0;
    next.disabled = place >= shown.length - 1;
    viewer.querySelector("output").textContent = shown.length ? `${place + 1} of ${shown.length}` : "No such case";
    const [heading, sides, chosen] = [viewer.querySelector(".case"), viewer.querySelector(".sides"), shown[place]];
    heading.replaceChildren();
    sides.replaceChildren();
    if (!chosen) return;
    const { instance, episodes } = chosen.details();
    const link = Object.assign(element("a", "", element("code", "", chosen.id)), { href: address() });
    heading.append("Case ", link, ` of ${chosen.task}`, element("small", "", instance));
    const titles = episodes.length > 1 ? [viewer.dataset.baseline, "Trained"] : ["The agent as it is"];
    const [urlOf, linkTo] = [(name) => data(viewer.querySelector(".images"))[name], (name) => moduleLink(name, chosen.task)];
    sides.append(...episodes.map((episode, arm) => side(episode, episode.version ?? titles[arm], urlOf, linkTo)));
  }

  function textsOf(each) {
    const { instance, episodes } = each.details();
    const turns = episodes.flatMap((episode) => episode.turns);
    const said = turns.filter((turn) => turn.who !== "system").map((turn) => `${turn.module ?? ""} ${turn.text}`);
    const own = [each.id, each.task, instance, ...said, ...episodes.map((episode) => episode.reason)];
    const prompts = turns.filter((turn) => turn.who === "system").map((turn) => turn.text);
    return [own.join("\n").toLowerCase(), prompts.join("\n").toLowerCase()];
  }

  // System prompts count only if nothing else matches, since one that lists the answers would match every case.
  function search(cases, words) {
    if (!words) return cases;
    const within = (count) => cases.filter((each) =>
      words.every((word) => (each.texts ??= textsOf(each)).slice(0, count).some((text) => text.includes(word))));
    const found = within(1);
    return found.length ? found : within(2);
  }

  function showGroups(cases, groupOf) {
    const lost = cases.filter(groupOf);
    const groups = [...Map.groupBy(lost, groupOf)].sort(([, one], [, other]) => other.length - one.length);
    viewer.querySelector(".losses").hidden = !lost.length;
    viewer.querySelector(".groups").replaceChildren(...groups.slice(0, GROUPS).map(([name, { length }], number) => {
      const button = element("button", "", element("span", "label", name), element("b", "", length));
      button.title = name;
      button.style.setProperty("--share", `${100 * length / lost.length}%`);
      button.setAttribute("aria-pressed", name === controls.group.value);
      button.onclick = () => {
        asNewPage(() => filter(name === controls.group.value ? "" : name));
        viewer.querySelectorAll(".groups button")[number].focus();
      };
      return element("li", "", button);
    }));
  }

  // `group` is a group of losses. It is dropped if the other filters leave none of it.
  function filter(group = controls.group.value) {
    const [task, module] = [controls.task.value, controls.module.value];
    const among = search(all.filter((each) => (!task || each.task === task) && (!module || each.modules.includes(module))),
      controls.find.value.toLowerCase().match(/\S+/g));
    for (const option of controls.show.options) {
      option.text = `${option.dataset.label} (${among.filter(FILTERS[option.value]).length})`;
    }
    const [kept, groupOf] = [among.filter(FILTERS[controls.show.value]), (each) => each.loss[controls.by.value || "mode"]];
    const inGroup = kept.filter((each) => groupOf(each) === group);
    [shown, controls.group.value] = inGroup.length ? [inGroup, group] : [kept, ""];
    showGroups(kept, groupOf);
    show(0);
  }

  // The address holds the filters and the open case, so that Back, a reload and a copied link all restore them.
  function address() {
    const filters = Object.values(controls).filter((each) => each.value).map((each) => [each.name, each.value]);
    if (!shown.length) return `#${main.id}-cases?${new URLSearchParams(filters)}`;
    return `#${main.id}-case-${shown[place].id}?${new URLSearchParams([...filters, ["of", shown[place].task]])}`;
  }

  function remember() {
    history.replaceState({ visited: true }, "", address());
  }

  function asNewPage(change) {
    remember();
    change();
    if (address() !== location.hash) history.pushState({ visited: true }, "", address());
  }

  function followAddress() {
    const [name, query] = location.hash.split("?");
    const id = name.startsWith(`#${main.id}-case-`) && name.slice(`#${main.id}-case-`.length);
    if (!id && !(name === `#${main.id}-cases` && query !== undefined)) return;
    const wanted = new URLSearchParams(query);
    for (const control of Object.values(controls)) control.value = wanted.get(control.name) ?? "";
    filter();
    const found = shown.findIndex((each) => each.id === id && each.task === (wanted.get("of") ?? each.task));
    if (found >= 0) show(found);
    // After Back, the browser restores the scroll itself.
    if (!history.state?.visited) viewer.scrollIntoView();
    remember();
  }

  viewer.oninput = () => { filter(); remember(); };
  previous.onclick = () => { show(place - 1); remember(); };
  next.onclick = () => { show(place + 1); remember(); };
  addEventListener("hashchange", followAddress);
  filter();
  followAddress();
}

// A link to a folded candidate opens it.
function unfold() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}

document.querySelectorAll(".samples").forEach(showSamples);
document.querySelectorAll(".viewer").forEach(setUp);
addEventListener("hashchange", unfold);
unfold();
