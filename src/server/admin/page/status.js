"use strict";
// Names come from clients, so everything here builds nodes and nothing parses HTML.

const REFRESH_MS = 2000;
const PREFIXES_SHOWN = 6;
const SOURCES = ["memory", "disk", "upstream"];
const OUTCOMES = ["hit", "revalidated", "partial", "miss", "stale", "bypass"];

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

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const rounded = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
const count = (value) => Math.round(value).toLocaleString("en");
const percent = orDash((ratio) => `${Number((100 * ratio).toFixed(1))}%`);
const latency = orDash((seconds) => (seconds < 1 ? `${rounded(1000 * seconds)} ms` : `${rounded(seconds)} s`));
const bytes = orDash((value) => {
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
    series: [{ name: "from memory or disk", colour: "memory", value: (point) => point.hit_ratio, shaded: true }],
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
  const line = svg("path", { class: `line ${series.colour}`, d: `M${top.join("L")}h0` });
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

  // The legend gives the values under the pointer, or else the newest.
  const distance = (point) => Math.abs(x(point) - (chart.pointer ?? right));
  const shown = points.reduce((best, point) => (distance(point) <= distance(best) ? point : best), points[0]);
  if (shown && chart.pointer != null) {
    data.push(svg("line", { class: "cursor", x1: x(shown), x2: x(shown), y1: top, y2: bottom }));
  }
  const entry = ({ name, colour, value }) =>
    html("li", { class: colour }, html("span", {}, `${name} ${chart.format(shown && value(shown))}`));
  canvas.replaceChildren(...grid, ...times, ...data);
  byId(id).querySelector("ul").replaceChildren(...chart.series.map(entry));
}

function bar(name, figure, share, colour) {
  const filled = html("div", { class: colour });
  filled.style.width = `${100 * Math.min(share || 0, 1)}%`;
  const label = html("bdi", { title: name }, name);
  const track = html("div", { class: "track" }, filled);
  return html("div", { class: "row" }, label, html("span", { class: "quiet" }, figure), track);
}

function list(id, rows) {
  byId(id).replaceChildren(...(rows.length ? rows : [html("p", {}, "Nothing has been read yet.")]));
}

function drawFigures(stats, points) {
  const served = sum(Object.values(stats.served_bytes));
  const upstreamTotal = (field) => sum(stats.upstreams.map((upstream) => upstream[field]));
  const texts = {
    build: `${stats.version} (${stats.commit}) · up ${period(stats.uptime_seconds)}`,
    "hit-ratio": percent(stats.hit_ratio),
    cached: bytes(served - (stats.served_bytes.upstream ?? 0)),
    served: `of ${bytes(served)} served in all`,
    requests: count(stats.requests),
    traffic: `${count(points.at(-1)?.requests_per_second ?? 0)} a second, ${count(stats.connections)} connected`,
    "upstream-requests": count(upstreamTotal("requests")),
    fetched: `${bytes(upstreamTotal("bytes"))} received`,
  };
  for (const [id, text] of Object.entries(texts)) byId(id).textContent = text;
}

function drawLists(stats) {
  list("tiers", stats.tiers.map(({ name, bytes: held, capacity_bytes: capacity }) =>
    bar(name, `${bytes(held)} of ${bytes(capacity)}`, held / capacity, name)));

  const estimates = stats.hit_ratio == null ? [] : Object.entries(stats.estimated_hit_ratio);
  list("estimates", estimates.map(([size, ratio]) =>
    html("div", {}, html("p", {}, size.replace("x", "×")), html("strong", {}, percent(ratio)))));

  const reads = OUTCOMES.map((outcome) => [outcome, stats.reads[outcome] ?? 0]);
  const total = sum(reads.map(([, number]) => number));
  list("reads", reads.map(([outcome, number]) => bar(outcome, count(number), number / total, outcome)));

  const prefixes = stats.busiest_prefixes.slice(0, PREFIXES_SHOWN);
  const most = Math.max(...prefixes.map((each) => each.bytes));
  list("prefixes", prefixes.map((each) => bar(each.prefix, bytes(each.bytes), each.bytes / most, "disk")));

  list("upstreams", stats.upstreams.map((each) => {
    const health = html("span", { class: `badge ${each.health}` }, each.health);
    const figures = [count(each.requests), count(each.errors), bytes(each.bytes), latency(each.mean_seconds)];
    return html("tr", {}, ...[each.name, health, ...figures].map((cell) => html("td", {}, cell)));
  }));
}

function showState(state) {
  if (byId("state").textContent === state) return;
  Object.assign(byId("state"), { className: `badge ${state}`, textContent: state });
  document.querySelector("main").classList.toggle("outdated", state === "unreachable");
}

let points = [];
const drawCharts = () => Object.keys(CHARTS).forEach((id) => drawChart(id, points));

async function fetchStats() {
  // Built from parts, since `fetch` refuses an address that inherits a password from the page's.
  const address = new URL("api/stats?history", location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(5 * REFRESH_MS) });
  return response.ok ? response.json() : null;
}

async function refresh() {
  const stats = await fetchStats().catch(() => null);
  setTimeout(refresh, REFRESH_MS);
  if (!stats) return showState("unreachable");
  points = stats.history ?? [];
  drawFigures(stats, points);
  drawLists(stats);
  drawCharts();
  showState(stats.draining ? "draining" : "live");
}

for (const [id, chart] of Object.entries(CHARTS)) {
  const canvas = byId(id).querySelector("svg");
  const pointAt = (pointer) => {
    chart.pointer = pointer;
    drawChart(id, points);
  };
  canvas.addEventListener("pointermove", (event) => pointAt(event.clientX - canvas.getBoundingClientRect().left));
  canvas.addEventListener("pointerleave", () => pointAt(null));
}
addEventListener("resize", drawCharts);
refresh();
