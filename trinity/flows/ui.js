// Added to the copy of Prefect's UI that our own server gives out. Prefect shows how a launch ended only under Details
// and at the far end of its log, so this repeats it under the launch's name, with a link to the report.
{
  const GO_ON = "Nothing is lost. To go on, choose Retry in this page's menu, or launch its form with the same `out`.";
  const ASKS_AGAIN = "If the browser asks, give the server's password with any user name.";
  // Prefect words these states itself.
  const MESSAGES = {
    CANCELLING: `Stopping once the calls in flight are recorded. ${GO_ON}`,
    CANCELLED: `Cancelled. ${GO_ON}`,
    CRASHED: `Its process ended unexpectedly. ${GO_ON}`,
  };
  const endings = new Map();

  const element = (tag, properties, ...children) => {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  };

  // A message holds text of users and models, so it only ever becomes text nodes.
  const paragraph = text =>
    element("p", {}, ...text.split("`").map((piece, place) => (place % 2 ? element("code", {}, piece) : piece)));

  const endingOf = async ({ id, state, deployment_id: isLaunch }, authorization) => {
    const message = (isLaunch && MESSAGES[state.type]) || state.message;
    if (!message || ["SCHEDULED", "PENDING", "RUNNING"].includes(state.type)) return null;
    const href = `/reports/${id}`;
    const report = await plainFetch(href, { method: "HEAD", headers: authorization ? { authorization } : {} });
    const [, firstSentence, rest] = message.match(/^(.*?(?:\.(?=\s)|$))\s*([^]*)/m);
    const parts = [firstSentence, rest].filter(Boolean).map(paragraph);
    if (report.ok) parts.push(element("a", { href, title: authorization ? ASKS_AGAIN : "" }, "Open the full report"));
    return element("section", { id: "trinity-ending", className: state.type, ariaLabel: "How it ended" }, ...parts);
  };

  const draw = () => {
    const login = document.querySelector('[placeholder="admin:pass"]');
    if (login) login.placeholder = "The value of TRINITY_PASSWORD";

    const wanted = endings.get(location.pathname.match(/\/flow-run\/([^/]+)/)?.[1]);
    const shown = document.getElementById("trinity-ending");
    if (shown === wanted) return;
    shown?.remove();
    if (wanted) document.querySelector("main [data-slot=breadcrumb]")?.closest(".justify-between")?.after(wanted);
  };

  // The page's own requests tell the state, so this needs no polling and always agrees with the state's badge.
  const plainFetch = fetch.bind(window);
  window.fetch = async (request, options) => {
    const response = await plainFetch(request, options);
    if (request.method === "GET" && response.ok && /\/api\/flow_runs\/[0-9a-f-]{36}$/.test(request.url)) {
      response.clone().json().then(async launch => {
        endings.set(launch.id, await endingOf(launch, request.headers.get("authorization")));
        draw();
      });
    }
    return response;
  };
  new MutationObserver(draw).observe(document.documentElement, { childList: true, subtree: true });
  // Going back before the next page has loaded changes the address and nothing else.
  addEventListener("popstate", draw);
}
