// The monitor's page: it follows the monitor, and withdraws its verdict when it cannot.
const POLL_MS = 2000;
const POLL_TIMEOUT_MS = 8000;
const PAGE_TIMEOUT_MS = 60000;
// The verdict stands only while the monitor keeps confirming it. One lost request is forgiven.
const MAX_SILENCE_MS = 10000;
const MAX_FAILURES = 2;
const ICON_COLOURS = { pass: "#17692f", fail: "#c4162a", error: "#7a3cc7", unknown: "#59636e" };

// It holds the hashes of the script and the style.
const policy = (page) => page.querySelector("meta[http-equiv=Content-Security-Policy]").content;

let confirmed = Date.now();
let failures = 0;
let isStarting = false;

async function get(query, timeout) {
  const reply = await fetch(location.pathname + query, { cache: "no-store", signal: AbortSignal.timeout(timeout) });
  if (!reply.ok) throw new Error(reply.statusText);
  return reply;
}

function update(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html");
  const report = fresh.getElementById("report");
  if (!report) throw new Error("this is not the monitor's page");
  // The monitor has been upgraded.
  if (policy(fresh) !== policy(document)) return location.reload();
  const focused = document.activeElement;
  showAges(report);
  patch(byId("report"), report);
  parsed = undefined;
  show();
  // A row loses the focus when it moves.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function whyWithdrawn() {
  if (failures >= MAX_FAILURES || Date.now() - confirmed > MAX_SILENCE_MS) return "Cannot reach the monitor.";
  return isStarting ? "The monitor has restarted, and its first round has not ended." : "";
}

function showVerdict() {
  const { verdict: last, name } = byId("report").dataset;
  const why = whyWithdrawn();
  const verdict = why ? "unknown" : last;
  document.documentElement.classList.toggle("withdrawn", Boolean(why));
  for (const banner of all(".lost")) {
    banner.hidden = !why;
    setText(banner, why && `${why} These results may be out of date.`);
  }
  setText(byId("verdict"), verdict.toUpperCase());
  setText(document.querySelector("title"), `${verdict.toUpperCase()} ${name} - fleetcheck`);
  const dot = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2"><circle cx="1" cy="1" r="1" fill="${ICON_COLOURS[verdict]}"/></svg>`;
  const icon = document.querySelector("link[rel=icon]");
  const href = `data:image/svg+xml,${encodeURIComponent(dot)}`;
  if (icon.href !== href) icon.href = href;
}

async function poll() {
  try {
    const { version, now } = await (await get("?poll", POLL_TIMEOUT_MS)).json();
    if (!Number.isFinite(now)) throw new Error("this is not the monitor");
    clockOffset = now * 1000 - Date.now();
    if (version && version !== byId("report").dataset.version) update(await (await get("", PAGE_TIMEOUT_MS)).text());
    [confirmed, failures, isStarting] = [Date.now(), 0, !version];
  } catch {
    failures += 1;
  }
  showVerdict();
  setTimeout(poll, POLL_MS);
}

// A hidden tab's timers may run only once a minute, so there only a poll decides.
setInterval(() => document.hidden || showVerdict(), 1000);
document.addEventListener("visibilitychange", () => document.hidden || showVerdict());
poll();
