"use strict";
// This asks the proxy for its figures and shows them. charts.js follows it in the same script.
// Names come from clients, so everything here builds nodes and nothing parses HTML.

const REFRESH_MS = 2000;
const PATIENCE_MS = 4000;
const PREFIXES_SHOWN = 12;
const RECENT_SECONDS = 60;
// While the page is visible, the proxy asks each store every few seconds, so a longer silence is news.
const SILENT_SECONDS = 15;
const OUTCOMES = {
  hit: "from the cache, without asking the store",
  revalidated: "from the cache, after the store confirmed it",
  partial: "some bytes came from the store",
  miss: "from the store",
  stale: "from the cache, while the store was down",
  bypass: "passed to the store, since it cannot be cached",
};
const CAUSES = {
  miss: "bytes that were not cached",
  revalidation: "checks that cached objects have not changed",
  listing: "listings",
  not_found: "objects that do not exist",
  bypass: "requests that are never cached",
  write: "writes",
};
const SIZES = { "0.5x": "half", "1x": "as it is", "2x": "twice", "4x": "4 times" };
const HIDDEN = "Names are shown only to the proxy's own user, or with its admin token.";

// These are the proxy's latest figures, when they came, and whether it has answered every request since.
const latest = { stats: null, time: null, isLive: false };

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

const nameNode = (text) => html("bdi", { class: "name", dir: "ltr" }, visible(text));
const paragraph = (...children) => html("p", {}, ...children);

function sayOrHide(id, text) {
  say(id, visible(text ?? ""));
  byId(id).hidden = !text;
}

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const signed = (format) => (value) => (value < 0 ? `−${format(-value)}` : format(value));
const rounded = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
const count = signed((value) => Math.round(value).toLocaleString("en"));
const counted = (number, noun) => `${count(number)} ${noun}${Math.abs(number) === 1 ? "" : "s"}`;
const percent = orDash((ratio) => `${Number((100 * ratio).toFixed(1))}%`);
const duration = orDash((seconds) => (seconds < 1 ? `${rounded(1000 * seconds)} ms` : `${rounded(seconds)} s`));
// The proxy knows the time of a read to within 2%, so a third digit would be made up.
const latency = orDash((seconds) => duration(Number(seconds.toPrecision(2))));
const bytes = signed((value) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 5);
  return `${rounded(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
});
const rate = orDash((value) => `${bytes(value)}/s`);
const clock = (time) => new Date(time).toLocaleTimeString("en", { hourCycle: "h23" });

// One GET costs a tiny part of a cent, so a small amount keeps two significant digits instead of showing as 0.00.
function money(amount, currency) {
  const size = Number(Math.abs(amount).toFixed(8));
  const digits = size >= 0.1 ? { minimumFractionDigits: 2, maximumFractionDigits: 2 } : { maximumSignificantDigits: 2 };
  const sign = amount < 0 && size > 0 ? "−" : "";
  const gap = /\p{L}$/u.test(currency) ? " " : "";
  return `${sign}${visible(currency)}${gap}${size.toLocaleString("en", digits)}`;
}

function period(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

// An age would soon be wrong on a page that gets no new figures, so such a page gives the time of day.
function moment(secondsAgo) {
  if (!latest.isLive) return `at ${clock(latest.time - 1000 * secondsAgo)}`;
  return secondsAgo < 1 ? "just now" : `${period(secondsAgo)} ago`;
}

const incident = ({ cause, seconds_ago: secondsAgo }) => `Last error, ${moment(secondsAgo)}: ${visible(cause)}`;
const lastError = (store) => (store.last_error ? incident(store.last_error) : "");

// A store that hangs gives no error until a request times out. Until then, its last answer says nothing about now.
const isSilent = (store) => store.health !== "failing" && (store.checked_seconds_ago ?? Infinity) > SILENT_SECONDS;

function lastCheck(store) {
  if (store.checked_seconds_ago == null) return "The store has not answered yet.";
  const what = store.health === "failing" ? "was last tried" : "last answered";
  return `The store ${what} ${moment(store.checked_seconds_ago)}.`;
}

function failingHeading(failing, all) {
  if (all === 1) return "The store is failing";
  return `${failing} of ${all} stores ${failing === 1 ? "is" : "are"} failing`;
}

// Gives the notice's class, its heading and its lines. The worst news comes first.
function verdict({ upstreams: stores, draining, last_failure: failure, shared_cache: shared }) {
  const having = (health) => stores.filter((store) => store.health === health);
  const [failing, degraded, silent] = [having("failing"), having("degraded"), stores.filter(isSilent)];
  const label = (store) => (stores.length > 1 ? `${visible(store.name)} (${visible(store.store)}): ` : "");
  const checks = (some) => some.map((store) => label(store) + lastCheck(store));
  const errors = (some) => some.map((store) => `${label(store)}${lastCheck(store)} ${lastError(store)}`);

  if (failing.length) return ["failing", failingHeading(failing.length, stores.length), errors(failing)];
  if (draining) return ["draining", "Stopping", ["Running requests may finish. New ones are refused."]];
  if (silent.length) return ["waiting", "Waiting for the store to answer", checks(silent)];
  if (degraded.length) return ["degraded", "Working again", errors(degraded)];
  if (failure && failure.seconds_ago < RECENT_SECONDS) {
    return ["degraded", "Some requests fail", [incident(failure), ...checks(stores)]];
  }
  if (shared?.health === "failing") {
    return ["degraded", "Not using the shared cache", [`Bytes come from the store. ${lastError(shared)}`]];
  }
  if (having("healthy").length) return ["working", "Working", checks(stores)];
  return ["idle", "Ready", [...checks(stores), "Nothing has shown yet whether reads are allowed."]];
}

function showNotice(kind, heading, lines) {
  byId("notice").className = `wide ${kind}`;
  say("state", heading);
  patch(byId("cause"), lines.map((line) => paragraph(line)));
}

function drawIntroduction(stats) {
  const running = `up ${period(stats.uptime_seconds)} · ${counted(stats.connections, "open connection")}`;
  say("build", `${stats.version} (${stats.commit})${latest.isLive ? ` · ${running}` : ""}`);
  say("stores", stats.upstreams.map((each) => visible(each.store)).join(", "));
  say("paste", `export AWS_ENDPOINT_URL_S3=${stats.endpoint}/`);
  sayOrHide("keys", stats.client_keys);
  sayOrHide("note", stats.note);
}

function drawFigures(stats) {
  const { saved, requests, failed_requests: failed } = stats;
  const served = sum(Object.values(stats.served_bytes));
  const texts = {
    "saved-bytes": bytes(saved.bytes),
    served: served ? `Clients read ${bytes(served)} of objects` : "Clients have read no object data",
    "hit-ratio": percent(stats.hit_ratio),
    "saved-requests": count(saved.requests),
    traffic: requests ? `Clients sent ${counted(requests, "request")}` : "Clients have sent no requests",
    waited: duration(stats.waited_seconds),
    failed: failed ? `${counted(failed, "request")} failed` : "No request failed",
  };
  for (const [id, text] of Object.entries(texts)) say(id, text);
}

function drawMoney(saved) {
  const amount = (part) => money(saved.money[part], saved.money.currency);
  const part = (name, label) => html("div", {}, paragraph(label), html("strong", {}, amount(name)));
  say("saved-money", amount("total"));
  patch(byId("money"), [
    part("gets", counted(saved.gets, "GET")),
    part("lists", counted(saved.lists, "LIST")),
    part("bytes", bytes(saved.bytes)),
  ]);
}

// These say why a saving can be negative, and why a fast job can have a low hit ratio.
function drawRemarks({ saved, warmed, prefetch_bytes: { fetched = 0, used = 0 } }) {
  const read = used >= fetched ? "all" : used ? bytes(used) : "none";
  const prefetched = `The proxy fetched ${bytes(fetched)} before clients asked, and they have read ${read} of it. ` +
    "The first read of such bytes is not a hit, since the store had to send them.";
  const loaded = `“nearside warm” has loaded ${counted(warmed.objects, "object")} (${bytes(warmed.bytes)}).`;
  sayOrHide("reason", saved.reason);
  sayOrHide("prefetched", fetched ? prefetched : null);
  sayOrHide("warmed", warmed.objects ? loaded : null);
}

function bar(label, figure, share, colour, ...more) {
  const track = html("progress", { class: colour, value: Math.min(share || 0, 1), "aria-hidden": true });
  return html("div", { class: "row" }, html("span", {}, label), html("span", { class: "quiet" }, figure), track, ...more);
}

function list(id, rows, otherwise = "Nothing has been read yet.") {
  patch(byId(id), rows.length ? rows : [paragraph(otherwise)]);
}

function drawCache(stats) {
  list("tiers", stats.tiers.map(({ name: tier, bytes: held, capacity_bytes: capacity }) =>
    bar(tier, `${bytes(held)} of ${bytes(capacity)}`, held / capacity, tier)));

  const estimates = stats.hit_ratio == null ? [] : Object.entries(stats.estimated_hit_ratio);
  list("estimates", estimates.map(([size, ratio]) =>
    html("div", {}, paragraph(SIZES[size]), html("strong", {}, percent(ratio)))));
  byId("about-estimates").hidden = !estimates.length;

  const total = sum(Object.values(stats.reads));
  list("reads", Object.entries(OUTCOMES).map(([outcome, meaning]) => {
    const number = stats.reads[outcome] ?? 0;
    return bar(outcome, count(number), number / total, outcome, html("small", {}, meaning));
  }));
}

function drawPrefixes(busiest, maySeeNames) {
  const prefixes = busiest.slice(0, PREFIXES_SHOWN);
  const most = Math.max(...prefixes.map((each) => each.bytes));
  const rows = prefixes.map((each) => bar(nameNode(each.prefix), bytes(each.bytes), each.bytes / most, "disk"));
  list("prefixes", rows, maySeeNames ? undefined : HIDDEN);
}

function storeEntry(store, health, check) {
  const shown = latest.isLive ? health : "unknown";
  const totals = [counted(store.requests, "request"), counted(store.errors, "error"), `${bytes(store.bytes)} received`];
  if (store.mean_seconds != null) totals.push(`${latency(store.mean_seconds)} on average`);
  return html("article", {},
    paragraph(html("span", { class: `badge ${shown}` }, shown), ` ${visible(store.name)}: `, nameNode(store.store)),
    paragraph(`${totals.join(", ")}. ${check}`),
    paragraph(lastError(store)));
}

function drawStores({ upstreams: stores, shared_cache: shared }) {
  const entries = stores.map((store) =>
    storeEntry(store, isSilent(store) ? "unknown" : store.health, lastCheck(store)));
  // The proxy does not probe a shared cache, so silence says nothing about one.
  if (shared) entries.push(storeEntry(shared, shared.health, ""));
  list("upstreams", entries);
}

function advice(reason, textToCopy, ...remarks) {
  return html("article", {},
    paragraph(visible(reason)), html("pre", {}, textToCopy), ...remarks.map((remark) => paragraph(visible(remark))));
}

function drawExplanation(explanation) {
  if (!explanation) return ["causes", "waits", "proposals"].forEach((id) => list(id, [], HIDDEN));
  const { waited_seconds: all, causes, prefixes, snapshot, proposals, notes } = explanation;
  const wait = (label, seconds) => bar(label, duration(seconds), seconds / all, "miss");
  const none = "No client has waited yet.";
  list("causes", causes.map((each) => wait(CAUSES[each.cause] ?? each.cause, each.seconds)), none);
  list("waits", prefixes.map((each) => wait(nameNode(each.prefix), each.seconds)), none);

  const gain = (seconds) => (seconds >= 0.001 ? ` This would have saved about ${latency(seconds)}.` : "");
  list("proposals", [
    ...(snapshot ? [advice(snapshot.reason, snapshot.command, `Risk: ${snapshot.risk}`)] : []),
    ...proposals.map((each) =>
      advice(each.reason + gain(each.saves_seconds), each.settings, each.placement, `Risk: ${each.risk}`)),
    ...notes.map((note) => html("article", {}, paragraph(visible(note)))),
  ], "No setting would have helped so far.");
}

function drawStats(stats) {
  drawIntroduction(stats);
  drawFigures(stats);
  drawMoney(stats.saved);
  drawRemarks(stats);
  drawCache(stats);
  drawStores(stats);
  const points = (stats.history ?? []).map((point) => ({ ...point, time: latest.time - 1000 * point.seconds_ago }));
  showHistory(points, latest.isLive);
}

// The last figures stay, but they are drawn again so that nothing in them claims to be current.
function showLoss(heading, ...lines) {
  latest.isLive = false;
  if (latest.stats) {
    lines.push(`The figures below are from ${clock(latest.time)}.`);
    drawStats(latest.stats);
  }
  showNotice("failing", heading, lines);
}

function showRefusedToken() {
  showLoss("Token refused", "Type the admin token in the password field of the browser's prompt. " +
    "The user name can be anything. If there is no prompt, reload the page.");
}

function request(path, options) {
  // The address is built from parts, since `fetch` refuses one that inherits a password from the page's.
  return fetch(new URL(path, location.origin + location.pathname), { cache: "no-store", ...options });
}

// A request without credentials never makes the browser prompt, so its 401 comes straight back.
async function wantsToken() {
  const answer = await request("api/stats", { credentials: "omit", signal: AbortSignal.timeout(PATIENCE_MS) });
  return answer.status === 401;
}

// Gives the answer's status with its parsed body, or its text if it is an error. Gives null if there is no answer.
//
// A browser holds back a 401 while it prompts for a new token, which looks like a proxy that hangs. So a late request
// is kept for as long as the proxy is there and wants a token: that leaves the prompt open, and the page carries on
// once the token has been typed.
async function ask(path) {
  const control = new AbortController();
  const read = async (answer) => ({ status: answer.status, body: await (answer.ok ? answer.json() : answer.text()) });
  const answered = request(path, { signal: control.signal }).then(read).catch(() => null);
  for (;;) {
    const answer = await Promise.race([answered, new Promise((resolve) => setTimeout(resolve, PATIENCE_MS, "late"))]);
    if (answer !== "late") return answer;
    if (await wantsToken().catch(() => false)) showRefusedToken();
    else control.abort();
  }
}

// Tells whether to go on. After a refused token, each request would prompt for it again.
async function update() {
  // A probe is a request to the store, which may cost money, so a tab that nobody sees asks for none.
  const answer = await ask(`api/stats?history${document.visibilityState === "visible" ? "&probe" : ""}`);
  if (answer?.status !== 200) {
    if (!answer) showLoss("The proxy does not answer");
    else if (answer.status === 401) showRefusedToken();
    else showLoss(`The proxy answers with error ${answer.status}`, visible(answer.body.trim()));
    return answer?.status !== 401;
  }
  const stats = answer.body;
  Object.assign(latest, { stats, time: Date.now(), isLive: true });
  showNotice(...verdict(stats));
  drawStats(stats);

  const explained = await ask("api/explain");
  if (explained?.status === 401) {
    showRefusedToken();
    return false;
  }
  // A caller who may not see names gets 403. After any other failure the old advice stays.
  drawPrefixes(stats.busiest_prefixes, explained?.status !== 403);
  if (explained?.status === 200) drawExplanation(explained.body);
  else if (explained?.status === 403) drawExplanation(null);
  return true;
}

async function refresh() {
  const goesOn = await update().catch((error) => {
    // A tab that was opened before an upgrade may not understand the new figures.
    reportError(error);
    showNotice("failing", "This page cannot show the proxy's figures", ["Reload the page."]);
    return true;
  });
  if (goesOn) setTimeout(refresh, REFRESH_MS);
}

addEventListener("DOMContentLoaded", refresh);
