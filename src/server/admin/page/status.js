"use strict";
// Names come from clients, so everything here builds nodes and nothing parses HTML.

const REFRESH_MS = 2000;
const PREFIXES_SHOWN = 12;
const RECENT_SECONDS = 60;
const SOURCES = ["memory", "disk", "shared", "upstream"];
const OUTCOMES = {
  hit: "from the cache, without asking the store",
  revalidated: "from the cache, after the store confirmed it",
  partial: "some bytes came from the store",
  miss: "from the store",
  stale: "from the cache, while the store was down",
  bypass: "relayed, since it cannot be cached",
};
const CAUSES = {
  miss: "bytes that were not cached",
  revalidation: "revalidating cached objects",
  listing: "listings",
  not_found: "objects that do not exist",
  bypass: "requests that are never cached",
  write: "writes",
};
const SIZES = { "0.5x": "half", "1x": "as it is", "2x": "twice", "4x": "4 times" };

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that a selection survives a refresh.
function patch(parent, children) {
  children.forEach((child, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old.nodeType === Node.TEXT_NODE) old.data === child.data || (old.data = child.data);
    else patch(fill(old, attributesOf(child, old), []), [...child.childNodes]);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}
function attributesOf(wanted, old) {
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  return Object.fromEntries([...wanted.attributes].map(({ name, value }) => [name, value]));
}
const say = (id, text) => patch(byId(id), [new Text(text)]);

// A name stays on its line and in its order, whatever it holds.
const visible = (text) =>
  text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const rounded = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
const count = (value) => Math.round(value).toLocaleString("en");
const percent = orDash((ratio) => `${Number((100 * ratio).toFixed(1))}%`);
const latency = orDash((seconds) => (seconds < 1 ? `${rounded(1000 * seconds)} ms` : `${rounded(seconds)} s`));
const bytes = orDash((value) => {
  if (value < 0) return `−${bytes(-value)}`;
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 5);
  return `${rounded(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
});
const rate = orDash((value) => `${bytes(value)}/s`);

function period(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

// A scale has the values of its grid lines, from the bottom up, and places a value between 0 and 1.
const linear = (top) => ({ ticks: [0, top / 2, top], place: (value) => value / top });
const powerOfTwo = (values) => linear(2 ** Math.ceil(Math.log2(Math.max(1024, ...values))));
function logarithmic(values) {
  const [low, high] = [-4, Math.ceil(Math.log10(Math.max(0.1, ...values)))];
  const ticks = Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step));
  return { ticks, place: (value) => Math.max(0, (Math.log10(value) - low) / (high - low)) };
}

const CHARTS = {
  hits: {
    format: percent,
    scale: () => linear(1),
    series: [{ name: "not from the store", colour: "memory", value: (point) => point.hit_ratio, shaded: true }],
  },
  throughput: {
    format: rate,
    scale: powerOfTwo,
    stacked: true,
    series: SOURCES.map((name) => ({ name, colour: name, value: (point) => point.bytes_per_second[name] ?? 0 })),
  },
  latency: {
    format: latency,
    scale: logarithmic,
    series: [
      { name: "median", colour: "memory", value: (point) => point.read_p50_seconds },
      { name: "99th percentile", colour: "slow", value: (point) => point.read_p99_seconds },
    ],
  },
};

// An idle interval has no ratio and no latency, so it is a gap in the line.
function unbrokenRuns(spots) {
  const runs = [[]];
  for (const spot of spots) spot ? runs.at(-1).push(spot) : runs.push([]);
  return runs.filter((run) => run.length);
}

function shapes(chart, series, run) {
  const top = run.map(({ x, y }) => `${x},${y}`);
  const outline = `M${[...top, ...run.map(({ x, floor }) => `${x},${floor}`).reverse()].join("L")}Z`;
  if (chart.stacked) return [svg("path", { class: `band ${series.colour}`, d: outline })];
  if (run.length === 1) return [svg("circle", { class: `dot ${series.colour}`, cx: run[0].x, cy: run[0].y, r: 4 })];
  const line = svg("path", { class: `line ${series.colour}`, d: `M${top.join("L")}` });
  return series.shaded ? [svg("path", { class: `area ${series.colour}`, d: outline }), line] : [line];
}

function drawChart(id, points) {
  const chart = CHARTS[id];
  const canvas = byId(id).querySelector("svg");
  const [left, right, top, bottom] = [chart.stacked ? 70 : 48, canvas.clientWidth, 8, canvas.clientHeight - 20];
  const span = [60, 120].find((seconds) => seconds >= (points[0]?.seconds_ago ?? 0)) ?? 300;
  const newest = points.at(-1)?.seconds_ago ?? 0;
  const x = (point) => Math.max(left, right - ((point.seconds_ago - newest) / span) * (right - left));
  const under = (point, layer) => (chart.stacked ? sum(chart.series.slice(0, layer).map((s) => s.value(point))) : 0);
  const heights = points.flatMap((point) => chart.series.map((s, layer) => under(point, layer) + s.value(point)));
  const scale = chart.scale(heights);
  const y = (value) => bottom - scale.place(value) * (bottom - top);

  const grid = scale.ticks.flatMap((tick) => [
    svg("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }),
    svg("text", { x: left - 7, y: y(tick) + 4, "text-anchor": "end" }, chart.format(tick)),
  ]);
  const times = [
    svg("text", { x: left, y: bottom + 16 }, `${span / 60} min ago`),
    svg("text", { x: right, y: bottom + 16, "text-anchor": "end" }, "now"),
  ];
  const data = chart.series.flatMap((series, layer) => {
    const spots = points.map((point) => {
      const [value, floor] = [series.value(point), under(point, layer)];
      return value == null ? null : { x: x(point), y: y(floor + value), floor: y(floor) };
    });
    return unbrokenRuns(spots).flatMap((run) => shapes(chart, series, run));
  });

  // The legend gives the values of the chosen moment, or else the newest.
  chart.nearest = (position) => points.reduce((best, point) => (Math.abs(x(point) - position) < Math.abs(x(best) - position) ? point : best), points[0]);
  const chosen = chart.time && points.find((point) => Math.abs(point.time - chart.time) < REFRESH_MS / 2);
  const shown = chosen || points.at(-1);
  if (chosen) data.push(svg("line", { class: "cursor", x1: x(chosen), x2: x(chosen), y1: top, y2: bottom }));
  const texts = chart.series.map(({ name, value }) => `${name} ${chart.format(shown && value(shown))}`);
  const when = chosen ? clock(chosen.time) : "now";
  canvas.replaceChildren(...grid, ...times, ...data);
  canvas.setAttribute("aria-label", `${byId(id).querySelector("h2").textContent}, ${when}: ${texts.join(", ")}`);
  const entries = chart.series.map(({ colour }, place) => html("li", { class: colour }, html("span", {}, texts[place])));
  patch(byId(id).querySelector("ul"), [html("li", { class: "quiet" }, html("time", {}, when)), ...entries]);
}

const clock = (time) => new Date(time).toLocaleTimeString("en", { hour12: false });
const nameNode = (text) => html("bdi", { class: "name", dir: "ltr" }, visible(text));

function bar(label, figure, share, colour, ...more) {
  const track = html("progress", { class: colour, value: Math.min(share || 0, 1), "aria-hidden": true });
  return html("div", { class: "row" }, html("span", {}, label), html("span", { class: "quiet" }, figure), track, ...more);
}

function list(id, rows, otherwise = "Nothing has been read yet.") {
  patch(byId(id), rows.length ? rows : [html("p", {}, otherwise)]);
}

const ago = ({ cause, seconds_ago: seconds }) =>
  `${visible(cause)} (${clock(Date.now() - 1000 * seconds)}, ${period(seconds)} ago)`;

// Its class, its heading and its explanation.
function verdict(stats) {
  const having = (health) => stats.upstreams.find((each) => each.health === health);
  const [failing, degraded] = [having("failing"), having("degraded")];
  const failure = stats.last_failure;
  if (failing) return ["failing", "The store is failing", `${failing.store}: ${ago(failing.last_error)}`];
  if (stats.draining) return ["draining", "Stopping", "Running requests may finish. New ones are refused."];
  if (degraded) return ["degraded", "Working again", `The store's last error: ${ago(degraded.last_error)}`];
  if (failure && failure.seconds_ago < RECENT_SECONDS) return ["degraded", "Some requests fail", ago(failure)];
  if (stats.shared_cache?.health === "failing") {
    return ["degraded", "Not using the shared cache", `Bytes come from the store: ${ago(stats.shared_cache.last_error)}`];
  }
  if (having("healthy")) return ["working", "Working", ""];
  return ["idle", "Ready", "No request has reached the store yet."];
}

function showNotice(kind, heading, cause) {
  byId("notice").className = `wide ${kind}`;
  say("state", heading);
  say("cause", cause);
}

function drawFigures(stats) {
  const { fetched = 0, used = 0 } = stats.prefetch_bytes;
  const texts = {
    build: `${stats.version} (${stats.commit}) · up ${period(stats.uptime_seconds)}`,
    stores: stats.upstreams.map((each) => visible(each.store)).join(", "),
    paste: `export AWS_ENDPOINT_URL=${stats.endpoint}`,
    "saved-bytes": bytes(stats.saved.bytes),
    served: `of ${bytes(sum(Object.values(stats.served_bytes)))} served`,
    "saved-requests": count(stats.saved.requests),
    traffic: `of ${count(stats.requests)}; ${count(stats.connections)} connected`,
    "hit-ratio": percent(stats.hit_ratio),
    prefetched: fetched ? `not counting ${bytes(used)} read of ${bytes(fetched)} prefetched` : "of bytes served",
    waited: latency(stats.waited_seconds),
    failed: `${count(stats.failed_requests)} requests failed`,
  };
  for (const [id, text] of Object.entries(texts)) say(id, text);
}

function drawLists(stats, maySeeNames) {
  list("tiers", stats.tiers.map(({ name: tier, bytes: held, capacity_bytes: capacity }) =>
    bar(tier, `${bytes(held)} of ${bytes(capacity)}`, held / capacity, tier)));

  const estimates = stats.hit_ratio == null ? [] : Object.entries(stats.estimated_hit_ratio);
  list("estimates", estimates.map(([size, ratio]) =>
    html("div", {}, html("p", {}, SIZES[size]), html("strong", {}, percent(ratio)))));

  const total = sum(Object.values(stats.reads));
  list("reads", Object.entries(OUTCOMES).map(([outcome, meaning]) => {
    const number = stats.reads[outcome] ?? 0;
    return bar(outcome, count(number), number / total, outcome, html("small", {}, meaning));
  }));

  const prefixes = stats.busiest_prefixes.slice(0, PREFIXES_SHOWN);
  const most = Math.max(...prefixes.map((each) => each.bytes));
  const rows = prefixes.map((each) => bar(nameNode(each.prefix), bytes(each.bytes), each.bytes / most, "disk"));
  list("prefixes", rows, maySeeNames ? undefined : HIDDEN);

  list("upstreams", stats.upstreams.concat(stats.shared_cache ?? []).map((each) => html("article", {},
    html("p", {}, html("span", { class: `badge ${each.health}` }, each.health), ` ${each.name}: `, nameNode(each.store)),
    html("p", {}, `${count(each.requests)} requests, ${count(each.errors)} errors, ${bytes(each.bytes)} received` +
      (each.mean_seconds == null ? "" : `, ${latency(each.mean_seconds)} on average`)),
    html("p", {}, each.last_error ? `Last error: ${ago(each.last_error)}` : ""))));
}

const HIDDEN = "Names are shown only to the proxy's own user, or with its admin token.";

function drawExplanation(explanation) {
  if (!explanation) return ["causes", "waits", "proposals"].forEach((id) => list(id, [], HIDDEN));
  const { waited_seconds: all, causes, prefixes, proposals, notes } = explanation;
  const none = "Nobody has waited yet.";
  list("causes", causes.map((each) => bar(CAUSES[each.cause], latency(each.seconds), each.seconds / all, "miss")), none);
  list("waits", prefixes.map((each) => bar(nameNode(each.prefix), latency(each.seconds), each.seconds / all, "miss")), none);
  const gain = (each) => (each.saves_seconds >= 0.001 ? ` It would have saved about ${latency(each.saves_seconds)}.` : "");
  list("proposals", [
    ...proposals.map((each) => html("article", {},
      html("p", {}, visible(each.reason) + gain(each)), html("pre", {}, each.settings), html("p", {}, `Risk: ${each.risk}`))),
    ...notes.map((note) => html("article", {}, html("p", {}, visible(note)))),
  ], "No setting would have helped so far.");
}

let points = [];
let answeredAt = null;
const drawCharts = () => Object.keys(CHARTS).forEach((id) => drawChart(id, points));

function ask(path) {
  // Built from parts, since `fetch` refuses an address that inherits a password from the page's.
  return fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(2 * REFRESH_MS) });
}

function ageOfFigures() {
  if (!answeredAt) return "";
  return `The figures below are from ${clock(answeredAt)}, ${period((Date.now() - answeredAt) / 1000)} ago.`;
}

// Tells whether to go on. After a refusal, each request would prompt for the token again.
async function update() {
  const answer = await ask("api/stats?history");
  if (answer.status === 401) {
    showNotice("failing", "Token refused", `Reload the page to give the admin token again. ${ageOfFigures()}`);
    return false;
  }
  const stats = await answer.json();
  const explained = await ask("api/explain");
  answeredAt = Date.now();
  points = (stats.history ?? []).map((point) => ({ ...point, time: answeredAt - 1000 * point.seconds_ago }));
  showNotice(...verdict(stats));
  drawFigures(stats);
  drawLists(stats, explained.ok);
  drawExplanation(explained.ok && (await explained.json()));
  drawCharts();
  return true;
}

async function refresh() {
  const goesOn = await update().catch(() => {
    showNotice("failing", "The proxy does not answer", ageOfFigures());
    say("build", "");
    for (const badge of document.querySelectorAll(".badge")) fill(badge, { class: "badge idle" }, []).textContent = "unknown";
    return true;
  });
  if (goesOn) setTimeout(refresh, REFRESH_MS);
}

for (const [id, chart] of Object.entries(CHARTS)) {
  const canvas = byId(id).querySelector("svg");
  const choose = (point) => {
    chart.time = point?.time;
    drawChart(id, points);
  };
  const pointAt = (event) => choose(chart.nearest?.(event.clientX - canvas.getBoundingClientRect().left));
  canvas.addEventListener("pointerdown", pointAt);
  canvas.addEventListener("pointermove", pointAt);
  // A finger leaves as soon as it has tapped.
  canvas.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && choose(null));
  canvas.addEventListener("focus", () => chart.time || choose(points.at(-1)));
  canvas.addEventListener("blur", () => choose(null));
  canvas.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const place = points.findLastIndex((point) => point.time < (chart.time ?? Infinity) + REFRESH_MS / 2);
    choose(points[Math.min(Math.max(place + step, 0), points.length - 1)]);
  });
}
addEventListener("resize", drawCharts);
refresh();
