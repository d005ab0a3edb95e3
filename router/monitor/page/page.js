// The status page. It polls /overview and draws the charts, the nodes and the latest requests, and it has a chat box.
// Whatever comes from the router or the user reaches the document as text, never as markup.
"use strict";

const POLL_MS = 1000;
const POLL_TIMEOUT_MS = 5000;
const REDRAW_MS = 50;
const CHART_S = 120;
const RECENT_S = 5;
const MAX_NODES_SHOWN = 256;

const PHASES = {
  queue: "queue",
  prefill: "prefill",
  transfer: "transfer",
  first_step: "first step",
  generation: "generation",
};
const WAITS = Object.keys(PHASES).filter((phase) => phase !== "generation");

// A proxy may serve the page at /prefix as well as at /prefix/.
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");

const session = { key: "", isLocked: false, isPaused: false, heardAt: null, polling: null };
const chat = { messages: [], replying: null };

// Formatting numbers

const sum = (values) => values.reduce((total, value) => total + value, 0);
const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const compact = (value) => value.toLocaleString("en", { notation: "compact" });
const percent = (part, whole) => `${whole > 0 ? Math.min(100, (100 * part) / whole) : 0}%`;

function duration(seconds) {
  if (seconds < 0.9995) return `${count(seconds * 1000)} ms`;
  if (seconds < 120) return `${count(seconds)} s`;
  return seconds < 7200 ? `${count(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value || step === 10);
}

// DOM helpers

const find = (selector, within = document) => within.querySelector(selector);
const copyOf = (template) => find(template).content.firstElementChild.cloneNode(true);
const element = (tag, className, textContent = "") =>
  Object.assign(document.createElement(tag), { className, textContent });

/** Sets the text of each selector's element. Unchanged text is left alone, so that a selection in it survives. */
function write(within, texts) {
  for (const [selector, text] of Object.entries(texts)) {
    const target = find(selector, within);
    if (target.textContent !== text) target.textContent = text;
  }
}

/** Makes a list's rows match the items. An item keeps its row between polls, and so its focus and open state. */
function showRows(list, items, keyOf, create, update) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  const rows = new Map([...list.children].map((row) => [row.dataset.key, row]));
  for (const [key, row] of rows) if (!wanted.has(key)) row.remove();

  let next = list.firstElementChild;
  for (const [key, item] of wanted) {
    const row = rows.get(key) ?? create();
    row.dataset.key = key;
    update(row, item);
    if (row === next) next = row.nextElementSibling;
    else list.insertBefore(row, next);
  }
}

// Charts

const CHARTS = [
  { title: "Time to first token", field: "first_token_s", ink: "first_step", isScatter: true },
  { title: "Gap between tokens", field: "gap_s", peak: "longest_gap_s", ink: "decode" },
  { title: "Prompt tokens", field: "prompt_tokens_per_s", ink: "prefill", isRate: true },
  { title: "Generated tokens", field: "generated_tokens_per_s", ink: "decode", isRate: true },
];

function createChart(chart) {
  const figure = copyOf("#chart");
  figure.classList.add(chart.ink);
  write(figure, { h2: chart.title });
  return figure;
}

/** Returns a moving average of a field. Prefill is counted a chunk at a time, so single seconds are too spiky. */
function smoothed(samples, field) {
  return samples.map((sample, index) => {
    const first = Math.max(0, index + 1 - RECENT_S);
    const recent = samples.slice(first, first + RECENT_S);
    return { ...sample, [field]: sum(recent.map((each) => each[field])) / recent.length };
  });
}

/** Returns a field's line segments, as lists of points. A sample without a value breaks the line. */
function segments(samples, field, top) {
  const found = [[]];
  for (const sample of samples) {
    if (sample[field] === null) found.push([]);
    else found.at(-1).push([CHART_S - sample.age_s, 100 * (1 - sample[field] / top)]);
  }
  return found.filter((points) => points.length);
}

/** Returns the chart's latest figure, and the remark that stands beside it. */
function headline(chart, samples) {
  const latest = samples.findLast((sample) => sample[chart.field] !== null);
  if (!latest) return ["–", "none lately"];

  const value = latest[chart.field];
  if (chart.isRate) return [count(value), `a second, over ${RECENT_S} s`];
  if (latest.age_s > RECENT_S) return [duration(value), `${duration(latest.age_s)} ago`];
  return [duration(value), chart.peak ? `longest ${duration(latest[chart.peak])}` : "latest"];
}

function plot(svg, chart, samples, top) {
  const draw = (path, shapes) => find(path, svg).setAttribute("d", shapes.join(""));
  const line = (points) => `M${points.join("L")}`;
  const found = segments(samples, chart.field, top);
  const lines = found.filter((points) => points.length > 1 && !chart.isScatter);
  const dots = found.filter((points) => !lines.includes(points)).flat();

  draw(".line", lines.map(line));
  draw(".area", chart.isRate ? lines.map((points) => `${line(points)}V100H${points[0][0]}Z`) : []);
  draw(".dots", dots.map((point) => `M${point}h0`));
  draw(".peak", chart.peak ? segments(samples, chart.peak, top).map(line) : []);
}

function showChart(figure, chart, measured) {
  const samples = chart.isRate ? smoothed(measured, chart.field) : measured;
  const highest = Math.max(0, ...samples.map((sample) => sample[chart.peak ?? chart.field] ?? 0));
  const top = roundUp(highest || 1);
  const format = chart.isRate ? compact : duration;
  const [value, remark] = headline(chart, samples);

  write(figure, { strong: value, ".aside": remark, ".top": format(top) });
  find("svg", figure).setAttribute("aria-label", `At most ${format(highest)} in the last two minutes`);
  plot(find("svg", figure), chart, samples, top);
}

// Nodes

function remarkOn(node) {
  if (node.state === "lost") return `Lost: ${node.lost_because}`;
  if (node.state === "draining") return "Draining";
  if (node.state === "checking") return "Waiting for a decode node to check its KV";
  return node.earlier_loss ? `Back after a loss: ${node.earlier_loss}` : "";
}

function showNode(row, node) {
  Object.assign(row.dataset, { role: node.role, state: node.state });
  const waiting = node.waiting ? `, ${count(node.waiting)} waiting` : "";
  const held = `${count(node.pages_held)} of ${count(node.pages_total)}`;
  write(row, {
    ".name": node.id,
    ".where": `${node.role} on ${node.host}`,
    ".busy .figure": `${Math.round(100 * node.busy)}% busy`,
    ".load .figure": `${count(node.requests)} of ${count(node.max_requests)} requests${waiting}`,
    ".pages .figure": `${held} pages held, ${count(node.pages_cached)} cached`,
    ".remark": remarkOn(node),
  });

  find(".busy i", row).style.width = percent(node.busy, 1);
  find(".load i", row).style.width = percent(node.requests, node.max_requests);
  find(".held", row).style.width = percent(node.pages_held, node.pages_total);
  find(".cached", row).style.width = percent(node.pages_cached, node.pages_total);
}

function showNodes(nodes) {
  const keyOf = (node) => `${node.incarnation} ${node.id}`;
  showRows(find("#nodes"), nodes.slice(0, MAX_NODES_SHOWN), keyOf, () => copyOf("#node"), showNode);

  const others = nodes.length - MAX_NODES_SHOWN;
  const note = others > 0 ? `And ${count(others)} more, which pd status lists.` : "";
  write(document, { "#nodes-note": nodes.length ? note : "No node has joined." });
}

// Requests

const waitOf = (request) => sum(WAITS.map((phase) => request.phases[phase]));

function createRequest() {
  const row = copyOf("#request");
  find(".waiting .steps", row).append(...WAITS.map((phase) => element("i", phase)));
  for (const [phase, name] of Object.entries(PHASES)) {
    const step = find(".waterfall", row).appendChild(copyOf("#phase"));
    step.classList.add(phase);
    write(step, { ".name": name });
  }
  return row;
}

function showStep(bar, seconds, scale) {
  bar.style.width = percent(seconds, scale);
  bar.classList.toggle("spent", seconds > 0);
}

function showWaterfall(waterfall, phases) {
  const whole = sum(Object.values(phases));
  let start = 0;
  for (const phase of Object.keys(PHASES)) {
    const step = find(`.${phase}`, waterfall);
    write(step, { ".figure": duration(phases[phase]) });
    showStep(find("i", step), phases[phase], whole);
    find("i", step).style.marginLeft = percent(start, whole);
    start += phases[phase];
  }
}

function routeOf(request) {
  return [
    request.prefill_node && `prefill on ${request.prefill_node}`,
    request.decode_node && `${request.prefill_node ? "decode" : "all"} on ${request.decode_node}`,
    request.cached_tokens && `${count(request.cached_tokens)} prompt tokens cached`,
    request.attempts > 1 && `${request.attempts} attempts`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function showRequest(row, request, scales) {
  const { phases } = request;
  row.dataset.outcome = request.outcome;
  write(row, {
    ".began": `${duration(Math.max(1, Math.round(request.age_s)))} ago`,
    ".tokens": `${count(request.prompt_tokens)} in, ${count(request.generated_tokens)} out`,
    ".waiting .figure": duration(waitOf(request)),
    ".generating .figure": phases.generation ? duration(phases.generation) : "",
    ".outcome": request.outcome.replaceAll("_", " "),
    ".route": routeOf(request),
    ".id": request.id,
  });

  for (const phase of WAITS) showStep(find(`.waiting .${phase}`, row), phases[phase], scales.wait);
  showStep(find(".generating i", row), phases.generation, scales.generation);
  showWaterfall(find(".waterfall", row), phases);
}

/** Shows the latest requests. Generation has its own scale, as it would dwarf TTFT, except in an opened row. */
function showRequests(requests) {
  const scales = {
    wait: Math.max(...requests.map(waitOf)),
    generation: Math.max(...requests.map((request) => request.phases.generation)),
  };
  const update = (row, request) => showRequest(row, request, scales);
  showRows(find("#requests"), requests, (request) => request.id, createRequest, update);

  find("#request-list").hidden = !requests.length;
  write(document, { "#requests-note": requests.length ? "" : "No requests yet. Send one from the chat." });
}

// Polling the router

/** An error that the router sent, as opposed to a failure of the network. */
class RouterError extends Error {}

/** Fetches one of the router's routes with the API key. Throws on an error status, and locks the page on a 401. */
async function call(path, options) {
  // A header's value is bytes, and the router reads them as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(session.key));
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(BASE + path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;

  if (response.status === 401) lock();
  const body = await response.json().catch(() => null);
  throw new RouterError(body?.error?.message ?? `HTTP ${response.status}`);
}

function showState(state, trouble = "") {
  document.body.dataset.state = state;
  write(document, { "#connection": state, "#trouble": trouble, "#pause": session.isPaused ? "Resume" : "Pause" });
}

/** Names the router's workers that are out of order, if it has several. */
function troubleOf(workers) {
  const unready = workers.length > 1 ? workers.filter((worker) => worker.state !== "ready") : [];
  return unready.map((worker) => `Router worker ${worker.index}: ${worker.state}.`).join(" ");
}

function showOverview(overview) {
  write(document, {
    "#model": overview.model,
    "#sentence": overview.bottleneck.sentence,
    "#queued": overview.queued ? `${count(overview.queued)} in the router's queue` : "",
  });
  find("#verdict").classList.toggle("strained", overview.bottleneck.pool !== null);

  const samples = overview.samples.filter((sample) => sample.age_s <= CHART_S);
  CHARTS.forEach((chart, index) => showChart(find("#charts").children[index], chart, samples));
  showNodes(overview.nodes);
  showRequests(overview.requests);
}

function showLocked(isLocked) {
  find("#lock").hidden = !isLocked;
  for (const part of ["#cluster", "#model", "#pause"]) find(part).hidden = isLocked;
}

/** Hides the figures and asks for an API key. */
function lock() {
  write(document, { "#refusal": session.key ? "That key was not accepted." : "" });
  Object.assign(session, { key: "", isLocked: true, isPaused: false, heardAt: null });
  restartPolling();
  showState("Locked");
  showLocked(true);
  find("#key").focus();
}

function unlock(event) {
  event.preventDefault();
  Object.assign(session, { key: find("#key").value.trim(), isLocked: false });
  find("#lock").reset();
  write(document, { "#refusal": "" });
  restartPolling();
}

async function poll(stopped) {
  try {
    const response = await call("overview", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
    const overview = await response.json();
    if (stopped.aborted) return;
    showOverview(overview);
    showLocked(false);
    showState("Live", troubleOf(overview.workers));
    session.heardAt = new Date();
  } catch (error) {
    if (stopped.aborted) return;
    const cause = error instanceof RouterError ? ` (${error.message})` : "";
    const age = session.heardAt ? ` These figures are from ${session.heardAt.toLocaleTimeString()}.` : "";
    showState("Disconnected", `The router does not answer${cause}. Trying again.${age}`);
  }
}

/** Stops the polling loop, and starts a new one unless the page is hidden, paused or locked. */
async function restartPolling() {
  session.polling?.abort();
  if (document.hidden || session.isPaused || session.isLocked) return;

  const { signal } = (session.polling = new AbortController());
  while (!signal.aborted) {
    await Promise.all([poll(signal), new Promise((resolve) => setTimeout(resolve, POLL_MS))]);
  }
}

function togglePause() {
  session.isPaused = !session.isPaused;
  showState(session.isPaused ? "Paused" : "Connecting");
  restartPolling();
}

// Chat

/** Yields the chunks of a streaming reply, parsed from its server-sent events. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new RouterError(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the stream ended early");
}

/** Redraws one turn of the chat. The view scrolls to the end, unless the reader has scrolled away from it. */
function showTurn(turn) {
  const turns = find("#turns");
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 32;
  write(turn.row, { ".thought": turn.thought, ".reply": turn.reply, ".error": turn.error, ".ending": turn.ending });
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
  turn.redraw = null;
}

function openTurn(prompt) {
  const row = find("#turns").appendChild(copyOf("#turn"));
  write(row, { ".prompt": prompt, ".ending": "Waiting for the first token…" });
  find("#turns").scrollTop = find("#turns").scrollHeight;
  return { row, thought: "", reply: "", error: "", ending: "", redraw: null };
}

async function streamReply(turn, messages, signal) {
  const sentAt = performance.now();
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } }),
    signal,
  });

  const facts = { tokens: "", first: "", limit: "" };
  for await (const { choices, usage } of chunksOf(response)) {
    const { content, reasoning } = choices[0]?.delta ?? {};
    if (content || reasoning) {
      facts.first ||= `first after ${duration((performance.now() - sentAt) / 1000)}`;
      turn.thought += reasoning ?? "";
      turn.reply += content ?? "";
      turn.redraw ??= setTimeout(showTurn, REDRAW_MS, turn); // A layout for each token would freeze the tab.
    }
    if (usage) facts.tokens = `${count(usage.completion_tokens)} tokens`;
    if (choices[0]?.finish_reason === "length") facts.limit = "cut at the length limit";
  }
  turn.ending = Object.values(facts).filter(Boolean).join(" · ");
}

function showReplying(replying) {
  if (document.activeElement.matches("#send, #stop")) find("#message").focus();
  chat.replying = replying;
  find("#send").hidden = Boolean(replying);
  find("#stop").hidden = !replying;
  find("#turns").setAttribute("aria-busy", Boolean(replying));
}

async function send(event) {
  event.preventDefault();
  const box = find("#message");
  const asked = { role: "user", content: box.value };
  if (chat.replying || !asked.content.trim()) return;

  box.value = "";
  showReplying(new AbortController());
  const turn = openTurn(asked.content);
  try {
    await streamReply(turn, [...chat.messages, asked], chat.replying.signal);
  } catch (error) {
    if (chat.replying.signal.aborted) turn.ending = "Stopped";
    else turn.error = error instanceof RouterError ? error.message : "The connection to the router was lost.";
  }
  showTurn(turn);
  showReplying(null);
  if (!turn.row.isConnected) return;

  // Templates want roles to alternate, so a prompt with no reply stays out of the history. It can be sent again.
  if (turn.reply) chat.messages.push(asked, { role: "assistant", content: turn.reply });
  else box.value ||= asked.content;
}

function clearChat() {
  chat.replying?.abort();
  chat.messages = [];
  find("#turns").replaceChildren();
  find("#message").focus();
}

function onChatKey(event) {
  if (event.isComposing) return;
  if (event.key === "Escape") chat.replying?.abort();
  if (event.key === "Enter" && !event.shiftKey) send(event);
}

// Start

find("#charts").append(...CHARTS.map(createChart));
find("#phases").append(...Object.entries(PHASES).map(([phase, name]) => element("li", phase, name)));

find("#lock").addEventListener("submit", unlock);
find("#pause").addEventListener("click", togglePause);
find("#composer").addEventListener("submit", send);
find("#message").addEventListener("keydown", onChatKey);
find("#stop").addEventListener("click", () => chat.replying?.abort());
find("#clear").addEventListener("click", clearChat);
document.addEventListener("visibilitychange", restartPolling);
restartPolling();
