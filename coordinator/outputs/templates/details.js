// The panel with one node's results.
const panel = byId("details");
const STATUSES = ["fail", "error", "warn", "pass", "skip"];

const badge = (word) => element("span", { class: `badge ${STATUSES.includes(word) ? word : "done"}` }, word);
const age = (time, suffix) => element("time", { datetime: time, "data-suffix": suffix });
const quiet = (...parts) => element("p", { class: "quiet" }, ...parts);
const labelled = (label, value) => value && element("p", {}, element("b", {}, `${label}: `), value);
const tableRow = (tag, cells, tone) => element("tr", { class: tone }, ...cells.map((cell) => element(tag, {}, cell)));
const shortTime = (time) => new Date(time).toUTCString().replace(/^\w+, (.{6}) \d+ (.{5}).*/, "$1 $2 UTC");
const lasting = (status, since) => since && element("span", {}, `${status} for `, age(since), `, since ${shortTime(since)}`);
const joined = (...parts) => parts.filter(Boolean).flatMap((part) => ["; ", part]).slice(1);
const rowOf = (name) => all("tr[data-node]").find((row) => row.dataset.key === name);

function finding(ids) {
  const [severity, code, message, hint, action, path] = ids.map(text);
  const file = message.includes(path) ? "" : path;
  const notes = [labelled("File", file), labelled("Fix", hint), labelled("Action", action)];
  return element("div", { class: `cause ${severity}` }, element("code", {}, code), element("p", {}, message), ...notes);
}

function figureTable(figures) {
  const compared = figures.some(([, , median]) => median);
  const columns = compared ? 4 : 2;
  const head = tableRow("th", ["measurement", "value", "median", "gap"].slice(0, columns));
  const rows = figures.map((ids) => tableRow("td", ids.slice(0, columns).map(text), text(ids[4])));
  return element("table", { class: "figures" }, head, ...rows);
}

function result([nameId, statusId, summaryId, since, checked, seconds, findings, figures, pairs]) {
  const [name, status, summary] = [nameId, statusId, summaryId].map(text);
  const when = age(text(checked) || byId("report").dataset.ended, " ago");
  const times = joined(lasting(status, text(since)), element("span", {}, "checked ", when), `took ${seconds} s`);
  const repeated = findings.some(([, , message]) => text(message) === summary);
  return element(
    "section",
    { "data-key": name },
    element("h3", {}, badge(status), ` ${name}`),
    status !== "skip" && quiet(...times),
    summary && !repeated && element("p", {}, summary),
    ...findings.map(finding),
    figures.length && figureTable(figures),
    pairs.length && element("dl", {}, ...pairs.map((id, at) => element(at % 2 ? "dd" : "dt", {}, text(id)))),
  );
}

function timeline(events, row) {
  const strip = row.querySelector(".strip");
  const start = age(row.closest("table").querySelector("thead time").dateTime, " ago");
  const ends = element("p", { class: "quiet ends" }, start, element("span", {}, "latest"));
  const lines = events.map((ids) => {
    const [at, what, detail] = ids.map(text);
    return tableRow("td", [element("span", { class: "quiet", title: at }, shortTime(at)), badge(what), detail]);
  });
  const parts = [element("h3", {}, "Timeline"), strip.cloneNode(true), ends, element("table", {}, ...lines)];
  return element("div", { id: "timeline" }, ...parts);
}

// Faults come first, then the timeline, then what passed.
function nodeDetails(row) {
  const [, status, since, machine, hold, findings, results, events] = data().nodes[row.dataset.node];
  const chosen = results.filter(([name]) => !view.check || text(name) === view.check);
  const isFirst = ([, each]) => view.check || !["pass", "skip"].includes(text(each));
  const about = joined(lasting(text(status), text(since)), text(machine));
  const [heldSince, reason, waiting] = hold.map(text);
  const why = [element("p", {}, reason), labelled("Still out", waiting)];
  const held = hold.length && [badge("quarantined"), " for ", age(heldSince), ...why];
  return [
    about.length && quiet(...about),
    held && element("div", { class: "cause quarantined", id: "hold" }, ...held),
    ...findings.map(finding),
    ...chosen.filter(isFirst).map(result),
    view.check && !chosen.length && quiet(`It has no result for ${view.check}.`),
    view.check && element("p", { id: "more" }, element("button", { "data-open": view.node }, "Show all its checks")),
    events.length && timeline(events, row),
    ...chosen.filter((each) => !isFirst(each)).map(result),
  ];
}

function showDetails() {
  const row = view.node && rowOf(view.node);
  for (const open of all("tr.open")) open.classList.remove("open");
  panel.hidden = !view.node;
  if (panel.hidden) return;
  row?.classList.add("open");
  const parts = row ? nodeDetails(row) : [quiet("The report has no result for this node.")];
  const fresh = element("div", {}, ...parts);
  showAges(fresh);
  patchChildren(byId("node"), element("h2", {}, `${view.node} `, row && badge(row.dataset.status)));
  patchChildren(byId("results"), fresh);
}

