// This draws the three charts. It follows status.js in one script, and uses its builders of nodes and its formats.

const SOURCES = { memory: "memory", disk: "disk", shared: "shared cache", upstream: "store" };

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
    series: [{ name: "from the cache", colour: "memory", value: (point) => point.hit_ratio, shaded: true }],
  },
  throughput: {
    format: rate,
    scale: powerOfTwo,
    stacked: true,
    series: Object.entries(SOURCES).map(([source, name]) => ({
      name,
      colour: source,
      value: (point) => point.bytes_per_second[source] ?? 0,
    })),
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

// The points are in order of time. They are not live once the proxy has stopped answering.
let timeline = { points: [], isLive: false };

// Only the points at which a chart shows something can be chosen, so a finger need not hit a lone dot.
function pointsWithValues(chart) {
  const shows = (value) => (chart.stacked ? value > 0 : value != null);
  return timeline.points.filter((point) => chart.series.some((series) => shows(series.value(point))));
}

function nearest(points, time) {
  const distance = (point) => Math.abs(point.time - time);
  return points.reduce((best, point) => (distance(point) < distance(best) ? point : best), points[0]);
}

// Each answer gives a point a slightly different time, so the chosen one is found again as the nearest.
function chosenPoint(chart) {
  if (chart.chosenTime == null) return null;
  const point = nearest(pointsWithValues(chart), chart.chosenTime);
  return point && Math.abs(point.time - chart.chosenTime) < REFRESH_MS ? point : null;
}

// Gives the edges of the plot and the times that it covers, and converts between a time and a position.
function frameOf(chart, canvas) {
  const { points } = timeline;
  const [left, right] = [chart.stacked ? 70 : 48, canvas.clientWidth];
  const minutes = [1, 2].find((each) => 60 * each >= (points[0]?.seconds_ago ?? 0)) ?? 5;
  const end = points.at(-1)?.time ?? Date.now();
  const msPerPixel = (60_000 * minutes) / (right - left);
  const x = (time) => Math.max(left, right - (end - time) / msPerPixel);
  const timeAt = (position) => end - (right - position) * msPerPixel;
  return { left, right, top: 8, bottom: canvas.clientHeight - 20, minutes, end, x, timeAt };
}

function timeLabels({ left, right, bottom, minutes, end }) {
  const [first, last] = timeline.isLive ? [`${minutes} min ago`, "now"] : [end - 60_000 * minutes, end].map(clock);
  return [
    svg("text", { x: left, y: bottom + 16 }, first),
    svg("text", { x: right, y: bottom + 16, "text-anchor": "end" }, last),
  ];
}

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

// The legend gives the values of the chosen moment, or else the newest.
function drawLegend(section, chart, chosen, end) {
  const shown = chosen ?? timeline.points.at(-1);
  const when = !chosen && timeline.isLive ? "now" : clock(chosen?.time ?? end);
  const texts = chart.series.map(({ name, value }) => `${name} ${chart.format(shown && value(shown))}`);
  const entries = chart.series.map(({ colour }, place) =>
    html("li", { class: colour }, html("span", {}, texts[place])));
  patch(section.querySelector("ul"), [html("li", { class: "quiet" }, html("time", {}, when)), ...entries]);
  const title = section.querySelector("h2").textContent;
  section.querySelector("svg").setAttribute("aria-label", `${title}, ${when}: ${texts.join(", ")}`);
}

function drawChart(id) {
  const [chart, canvas, { points }] = [CHARTS[id], byId(id).querySelector("svg"), timeline];
  const frame = frameOf(chart, canvas);
  const { left, right, top, bottom, x } = frame;
  const under = (point, layer) => (chart.stacked ? sum(chart.series.slice(0, layer).map((s) => s.value(point))) : 0);
  const heights = points.flatMap((point) => chart.series.map((s, layer) => under(point, layer) + s.value(point)));
  const scale = chart.scale(heights);
  const y = (value) => bottom - scale.place(value) * (bottom - top);

  const grid = scale.ticks.flatMap((tick) => [
    svg("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }),
    svg("text", { x: left - 7, y: y(tick) + 4, "text-anchor": "end" }, chart.format(tick)),
  ]);
  const data = chart.series.flatMap((series, layer) => {
    const spots = points.map((point) => {
      const [value, floor] = [series.value(point), under(point, layer)];
      return value == null ? null : { x: x(point.time), y: y(floor + value), floor: y(floor) };
    });
    return unbrokenRuns(spots).flatMap((run) => shapes(chart, series, run));
  });
  const chosen = chosenPoint(chart);
  chart.chosenTime = chosen?.time;
  if (chosen) data.push(svg("line", { class: "cursor", x1: x(chosen.time), x2: x(chosen.time), y1: top, y2: bottom }));
  canvas.replaceChildren(...grid, ...timeLabels(frame), ...data);
  drawLegend(byId(id), chart, chosen, frame.end);
}

const drawCharts = () => Object.keys(CHARTS).forEach(drawChart);

function showHistory(points, isLive) {
  timeline = { points, isLive };
  drawCharts();
}

function listenToChart(id) {
  const [chart, canvas] = [CHARTS[id], byId(id).querySelector("svg")];
  const choose = (point) => {
    chart.chosenTime = point?.time;
    drawChart(id);
  };
  const pointAt = (event) => {
    const time = frameOf(chart, canvas).timeAt(event.clientX - canvas.getBoundingClientRect().left);
    choose(nearest(pointsWithValues(chart), time));
  };
  canvas.addEventListener("pointerdown", pointAt);
  canvas.addEventListener("pointermove", pointAt);
  // A finger leaves as soon as it has tapped, so only a mouse that leaves ends the choice.
  canvas.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && choose(null));
  canvas.addEventListener("focus", () => chart.chosenTime || choose(pointsWithValues(chart).at(-1)));
  canvas.addEventListener("blur", () => choose(null));
  canvas.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const [points, chosen] = [pointsWithValues(chart), chosenPoint(chart)];
    choose(chosen ? (points[points.indexOf(chosen) + step] ?? chosen) : points.at(-1));
  });
}

Object.keys(CHARTS).forEach(listenToChart);
addEventListener("resize", drawCharts);
