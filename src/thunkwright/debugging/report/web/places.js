// The address says what is shown, so that Back, a reload and a link lead there. The history holds the finer details.

const NOTING_DELAY = 100; // milliseconds: browsers limit how often the history may be written
const scrollers = () => [...tabs.get(currentView()).element.querySelectorAll(".page, .graph, .columns, .index, .listing")];

function address() {
  const { node } = selection;
  const fields = {
    ...tabs.get(currentView()).view.spot?.(),
    node: node?.name,
    of: node && named.get(node.name) !== node && node.scope.name,
  };
  const query = String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));
  return `#${currentView().toLowerCase()}${query && `?${query}`}`;
}

/** Another view, node or part of the program is a step that Back undoes. Scrolling and zooming are not. */
function notePlace(isStep = address() !== location.hash) {
  const state = {
    page: data.digest,
    detail: tabs.get(currentView()).view.detail?.(),
    scrolls: scrollers().map((each) => [each.scrollLeft, each.scrollTop]),
  };
  history[isStep ? "pushState" : "replaceState"](state, "", address());
}

function goToAddress() {
  const [asked, query] = location.hash.slice(1).split("?");
  const spot = Object.fromEntries(new URLSearchParams(query));
  const title = [...tabs.keys()].find((each) => each.toLowerCase() === asked);
  const state = history.state?.page === data.digest ? history.state : null; // the file may have been written anew
  const candidates = scopes.find((scope) => scope.name === spot.of)?.nodes;
  select(candidates?.find((node) => node.name === spot.node) ?? named.get(spot.node) ?? null);
  const view = openView(title ?? (data.profile ? "Profile" : nodes.length ? "Graph" : "Passes"));
  if (title && (query || state)) view.restore?.(spot, state?.detail);
  scrollers().forEach((each, n) => {
    const place = state?.scrolls[n];
    if (place) each.scrollBack ? each.scrollBack(...place) : each.scrollTo(...place);
  });
  notePlace(false);
}

function keepPlaces() {
  let timer = null;
  function noteNow() {
    if (timer === null) return;
    clearTimeout(timer);
    timer = null;
    notePlace();
  }
  const noteSoon = () => (timer ??= setTimeout(noteNow, NOTING_DELAY));
  for (const event of ["click", "keydown", "change", "scroll"]) addEventListener(event, noteSoon, true);
  for (const event of ["pointerdown", "beforeunload"]) addEventListener(event, noteNow, true);
  addEventListener("popstate", goToAddress);
  goToAddress();
}
