// The filter hides rows of the grid, and marks the remaining nodes in the plots.

function globSource(part) {
  return part.replace(/\[(!?)(\]?[^\]]*)\]|[^\w]/gu, (token, negated, members) => {
    if (members) return `[${negated ? "^" : ""}${members.replace(/[\\^\]]/g, "\\$&")}]`;
    return token === "?" ? "." : token.replace(/[\\^$.+()[\]{}|]/g, "\\$&");
  });
}

// A plain word is looked for anywhere in a name. A glob must fit all of it, as with --nodes.
function matcher(word) {
  if (!/[*?[]/.test(word)) return (name) => name.includes(word);
  const [first, ...middle] = word.split("*").map(globSource);
  const last = middle.length ? `.*${middle.pop()}` : "";
  // A lookahead does not backtrack, so many stars cannot freeze the page.
  const between = middle.map((part, at) => `(?=(?<p${at}>.*?${part}))\\k<p${at}>`).join("");
  try {
    const glob = new RegExp(`^${first}${between}${last}$`, "s");
    return (name) => name === word || glob.test(name);
  } catch {
    // Such as the range [z-a].
    return (name) => name === word;
  }
}

function nameFilter(typed) {
  const words = typed.toLowerCase().split(/[\s,]+/).filter((word) => word && word !== "!");
  const wanted = words.filter((word) => word[0] !== "!").map(matcher);
  const unwanted = words.filter((word) => word[0] === "!").map((word) => matcher(word.slice(1)));
  const fits = (name, matchers) => matchers.some((matches) => matches(name.toLowerCase()));
  return (name) => (!wanted.length || fits(name, wanted)) && !fits(name, unwanted);
}

// `nodes` has positions in the report. With null, nothing is marked.
function markPlots(nodes) {
  for (const plot of all("[data-plot]")) {
    const marks = new Set();
    if (nodes) {
      const [column, ys] = data().points[plot.dataset.plot];
      const [owners, xs] = data().columns[column];
      owners.forEach((owner, at) => nodes.has(owner) && marks.add(`M${xs[at]} ${ys[at]}m0-3l3 3-3 3-3-3z`));
    }
    plot.classList.toggle("filtered", Boolean(nodes));
    plot.lastElementChild.setAttribute("d", [...marks].join(""));
  }
  byId("legend")?.toggleAttribute("hidden", !nodes);
}

function applyFilter() {
  if (!byId("controls")) return;
  const hidden = view.hide.split(",");
  if (byId("search").value !== view.filter) byId("search").value = view.filter;
  for (const box of all("#controls [type=checkbox]")) box.checked = !hidden.includes(box.value);
  const isNamed = nameFilter(view.filter);
  const rows = all("tr[data-node]");
  const shown = new Set();
  for (const row of rows) {
    row.hidden = !isNamed(row.dataset.key) || hidden.includes(row.dataset.status);
    if (!row.hidden) shown.add(Number(row.dataset.node));
  }
  setText(byId("shown"), `${shown.size.toLocaleString("en")} of ${rows.length.toLocaleString("en")} shown`);
  markPlots(shown.size < rows.length ? shown : null);
}

function readFilter({ target }) {
  const hidden = new Set(view.hide.split(",").filter(Boolean));
  if (target.type === "search") view.filter = target.value;
  else hidden[target.checked ? "delete" : "add"](target.value);
  view.hide = [...hidden].join(",");
}

