"use strict";
// Text from the report is added only as text nodes, never as HTML.
const byId = (id) => document.getElementById(id);
const rows = [...document.querySelectorAll("tr[data-node]")];
const panel = byId("details");
let data;

function element(tag, className, ...children) {
  const created = document.createElement(tag);
  created.className = className;
  created.append(...children);
  return created;
}

const text = (id) => data.texts[id];
const badge = (id) => element("span", `badge ${text(id)}`, text(id));

function finding([severity, code, message, hint]) {
  const parts = [element("code", "", text(code)), element("p", "", text(message))];
  if (text(hint)) parts.push(element("p", "", element("b", "", "Fix: "), text(hint)));
  return element("div", `cause ${text(severity)}`, ...parts);
}

function result([name, status, summary, seconds, findings, pairs]) {
  const list = element("dl", "");
  pairs.forEach((id, at) => list.append(element(at % 2 ? "dd" : "dt", "", text(id))));
  const took = element("span", "quiet", ` ${seconds} s`);
  const title = element("h3", "", badge(status), ` ${text(name)}`, took);
  return element("section", "", title, element("p", "", text(summary)), ...findings.map(finding), list);
}

function showDetails(cell) {
  data ??= JSON.parse(byId("data").textContent);
  const [name, status, findings, results] = data.nodes[cell.parentElement.dataset.node];
  const check = cell.closest("table").tHead.rows[0].cells[cell.cellIndex].textContent;
  const shown = results.filter(([id]) => cell.cellIndex < 2 || text(id) === check);
  const title = element("h2", "", `${text(name)} `, badge(status));
  panel.lastChild.replaceChildren(title, ...findings.map(finding), ...shown.map(result));
  panel.hidden = false;
  panel.scrollTop = 0;
}

function filter() {
  const wanted = byId("search").value.trim().toLowerCase();
  const statuses = [...document.querySelectorAll("#controls :checked")].map((box) => box.value);
  for (const row of rows) {
    const named = row.cells[0].textContent.toLowerCase().includes(wanted);
    row.hidden = !named || !statuses.includes(row.dataset.status);
  }
  byId("shown").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} shown`;
}

if (rows.length) {
  byId("controls").hidden = false;
  byId("controls").addEventListener("input", filter);
  byId("grid").addEventListener("click", (event) => {
    const cell = event.target.closest("tbody td, tbody th");
    if (cell) showDetails(cell);
  });
  byId("close").addEventListener("click", () => (panel.hidden = true));
  document.addEventListener("keydown", (event) => (panel.hidden ||= event.key === "Escape"));
}
