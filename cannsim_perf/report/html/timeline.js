// The timeline: a tree of runs, ranks, cores and lanes on one canvas. Only the rows in sight are drawn, and a row
// with more events than pixels is shaded by how busy each pixel is. Times are picoseconds.
"use strict";
const ROW = 22, AXIS = 24, NAMES = 230, MOST_BARS = 700, LEAST_SPAN = 200, CRITICAL = "#e0002a";
const $ = id => document.getElementById(id);
const data = JSON.parse($("data").textContent), kinds = data.kinds;
const canvas = $("timeline"), scroller = $("scroller"), tip = $("tip"), pen = canvas.getContext("2d");
const whole = Math.max(LEAST_SPAN, ...data.runs.map(run => run.end_ps * 1.005));
let roots = [], rows = [], from = 0, to = whole, width = 1, height = 1, pending = false, drag = null, pointerX = null;

async function unpack([size, text]) {
  const raw = atob(text), bytes = new Uint8Array(raw.length);
  for (let at = 0; at < raw.length; at++) bytes[at] = raw.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new (size === 4 ? Int32Array : Float64Array)(await new Response(stream).arrayBuffer());
}

function addedUp(steps) {
  let total = 0;
  return Float64Array.from(steps, step => total += step);
}

// The first position from `low` to `high` whose value is above `time`.
function after(values, time, low, high) {
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (values[middle] > time) high = middle; else low = middle + 1;
  }
  return low;
}

// A node shows `lanes`, and stands for the lanes from `first` up to `last`.
async function tree(run) {
  const [steps, lengths, waits, label, waitedFor, spans, cause, lane] = await Promise.all([...run.events, ...run.path].map(unpack));
  const start = addedUp(steps), ends = addedUp(spans), kindOf = run.labels.map(each => kinds.indexOf(each[1]));
  Object.assign(run, {start, end: start.map((time, at) => time + lengths[at]), waits, label, waitedFor, kindOf});
  run.path = {start: ends.map((time, at) => time - spans[at]), end: ends, cause, lane};
  const node = (parent, name, first) => {
    const made = {run, parent, name, first, last: first, lanes: [], children: [], open: false};
    if (parent) parent.children.push(made);
    return made;
  };
  const root = Object.assign(node(null, run.title, 0), {open: true});
  node(root, "critical path", 0).isPath = true;
  let count = 0, rankNode = null, coresNode = null, groupNode = null;
  run.lanes = run.lanes.map(([rank, group, name, events], number) => {
    const own = {rank, group, name, low: count, high: count += events}, isCore = group.startsWith("core");
    if (rankNode?.rank !== rank) {
      rankNode = Object.assign(run.ranks > 1 ? node(root, `rank ${rank}`, number) : root, {rank});
      coresNode = groupNode = null;
    }
    const isGrouped = isCore || group === "links" || group === "AICPU";
    if (isCore) coresNode ??= node(rankNode, "cores", number);
    if (isGrouped && groupNode?.name !== group) groupNode = node(isCore ? coresNode : rankNode, group, number);
    own.node = node(isGrouped ? groupNode : rankNode, isCore ? name.slice(group.length + 1) : name, number);
    for (let above = own.node; above; above = above.parent) {
      above.last = number + 1;
      if (above === own.node || above === groupNode || above === coresNode || group === "streams") above.lanes.push(own);
    }
    return own;
  });
  return root;
}

function reveal(node) {
  for (let above = node.parent; above; above = above.parent) above.open = true;
}

function layOut() {
  rows = [];
  const walk = (node, depth) => {
    rows.push(Object.assign(node, {depth}));
    if (node.open) node.children.forEach(child => walk(child, depth + 1));
  };
  roots.forEach(root => roots.length > 1 ? walk(root, 0) : root.children.forEach(child => walk(child, 0)));
  $("extent").style.height = `${AXIS + rows.length * ROW}px`;
  width = Math.max(50, scroller.clientWidth - NAMES);
  height = scroller.clientHeight;
  canvas.width = (NAMES + width) * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  Object.assign(canvas.style, {width: `${NAMES + width}px`, height: `${height}px`});
  draw();
}

const xOf = time => Math.min(width, Math.max(0, (time - from) / (to - from) * width));
const timeAt = x => from + (x - NAMES) / width * (to - from);
const us = (time, digits = 3) => (time / 1e6).toLocaleString("en", {minimumFractionDigits: digits, maximumFractionDigits: digits});
const inSight = (source, low, high) => [after(source.end, from, low, high), after(source.start, to, low, high)];

function bar(start, end, y, colour, text, thickness = ROW - 6) {
  const left = xOf(start), length = xOf(end) - left;
  pen.fillStyle = colour;
  pen.fillRect(left, y + 2, Math.max(1, length > 5 ? length - 1 : length), thickness);
  if (text && length > 24 && pen.measureText(text).width + 8 < length) {
    const [red, green] = [1, 3].map(at => parseInt(colour.slice(at, at + 2), 16));
    pen.fillStyle = 0.35 * red + 0.65 * green > 140 ? "black" : "white";
    pen.fillText(text, left + 4, y + ROW / 2 - 1);
  }
}

// Adds a span to the changes in how much of each pixel is covered.
function cover(changes, start, end) {
  const left = xOf(start), right = xOf(end), a = Math.floor(left), b = Math.floor(right);
  changes[a] += 1 - (left - a);
  changes[a + 1] += left - a;
  changes[b] -= 1 - (right - b);
  changes[b + 1] -= right - b;
}

function shade(changes, sharers, y, thickness, colour) {
  pen.fillStyle = colour;
  for (let x = 0, covered = 0, since = 0, shown = 0; x <= width; x++) {
    covered += changes[x];
    const level = x < width && covered > 1e-6 ? Math.min(16, Math.ceil(2 + 14 * covered / sharers)) : 0;
    if (level !== shown) {
      pen.globalAlpha = shown / 16;
      pen.fillRect(since, y, x - since, thickness);
      [since, shown] = [x, level];
    }
  }
  pen.globalAlpha = 1;
}

function drawEvents({run, lanes}, y) {
  if (lanes.length === 1) {
    const [low, high] = inSight(run, lanes[0].low, lanes[0].high);
    if (high - low <= MOST_BARS) {
      for (let at = low; at < Math.min(high + 1, lanes[0].high); at++) {
        const [name, kind] = run.labels[run.label[at]], waitsFrom = run.start[at] - run.waits[at];
        if (run.waits[at] && waitsFrom < to && run.start[at] > from) bar(waitsFrom, run.start[at], y, data.styles[data.wait][1]);
        if (at < high) bar(run.start[at], run.end[at], y, data.styles[kind][1] + (name === "folded" ? "a0" : ""), name);
      }
      return;
    }
  }
  const strips = new Map();
  for (const lane of lanes) {
    lane.kinds ??= new Set(Array.from(new Set(run.label.subarray(lane.low, lane.high)), each => run.kindOf[each]));
    for (const kind of lane.kinds) {
      if (!strips.has(kind)) strips.set(kind, {changes: new Float64Array(width + 2), sharers: 0});
      strips.get(kind).sharers++;
    }
    const [low, high] = inSight(run, lane.low, lane.high);
    for (let at = low; at < high; at++) cover(strips.get(run.kindOf[run.label[at]]).changes, run.start[at], run.end[at]);
  }
  const thickness = (ROW - 6) / strips.size;
  [...strips].sort((a, b) => a[0] - b[0]).forEach(([kind, {changes, sharers}], at) =>
    shade(changes, sharers, y + 2 + at * thickness, thickness, data.styles[kinds[kind]][1]));
}

function drawPath(node, y) {
  const {path, causes} = node.run, [low, high] = inSight(path, 0, path.end.length);
  for (let at = low, reached = -1; at < high; at++) {
    if (!node.isPath && (path.lane[at] < node.first || path.lane[at] >= node.last)) continue;
    const right = xOf(path.end[at]), [name, colour] = causes[path.cause[at]];
    if (right < reached + 0.5) continue;
    reached = right;
    if (node.isPath) bar(path.start[at], path.end[at], y, colour, name);
    else bar(path.start[at], path.end[at], y + ROW - 6, CRITICAL, "", 2);
  }
}

function drawName(node, y) {
  const left = 6 + 12 * node.depth;
  let text = node.name.slice(0, 60);
  while (pen.measureText(text).width > NAMES - left - 22) text = `${text.slice(0, -2)}\u2026`;
  pen.fillStyle = node.isPath ? CRITICAL : "#1c2430";
  pen.fillText(text, left + 12 - NAMES, y + ROW / 2);
  if (node.children.length) pen.fillText(node.open ? "\u25be" : "\u25b8", left - NAMES, y + ROW / 2);
}

function draw() {
  pending = false;
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, NAMES * devicePixelRatio, 0);
  pen.clearRect(-NAMES, 0, NAMES + width, height);
  Object.assign(pen, {font: "12px system-ui, sans-serif", textBaseline: "middle"});
  const top = scroller.scrollTop, rough = (to - from) / width * 110, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find(each => each * power >= rough), ticks = [];
  for (let time = Math.ceil(from / step) * step; time < to; time += step) ticks.push(time);
  pen.fillStyle = "#eef0f3";
  ticks.forEach(time => pen.fillRect(xOf(time), 0, 1, height));
  for (let at = Math.floor(top / ROW); at < rows.length && AXIS + at * ROW - top < height; at++) {
    const node = rows[at], y = AXIS + at * ROW - top;
    pen.fillStyle = node.open ? "#e9edf2" : "#eef0f3";
    pen.fillRect(-NAMES, node.open ? y : y + ROW - 1, NAMES + width, node.open ? ROW - 1 : 1);
    drawName(node, y);
    if (!node.open) {
      drawEvents(node, y);
      drawPath(node, y);
    }
  }
  pen.fillStyle = "#f5f6f8";
  pen.fillRect(-NAMES, 0, NAMES + width, AXIS);
  pen.fillStyle = "#5a6675";
  const digits = Math.max(0, 6 - Math.floor(Math.log10(step)));
  pen.fillText("us since the first submission", 6 - NAMES, AXIS / 2);
  for (const time of ticks) {
    pen.fillRect(xOf(time), AXIS - 6, 1, 6);
    if (xOf(time) < width - 40) pen.fillText(us(Math.abs(time), digits), xOf(time) + 3, AXIS / 2);
  }
  $("window").textContent = `${us(from, Math.max(3, digits))} to ${us(to, Math.max(3, digits))} us`;
}

function redraw() {
  if (!pending) requestAnimationFrame(draw);
  pending = true;
}

function show(start, span) {
  span = Math.min(whole, Math.max(LEAST_SPAN, span));
  from = Math.min(whole - span, Math.max(0, start));
  to = from + span;
  tip.hidden = true;
  redraw();
}

function zoom(factor, x = NAMES + width / 2) {
  const span = Math.max(LEAST_SPAN, (to - from) * factor);
  show(timeAt(x) - (x - NAMES) / width * span, span);
}

// The event under a time, or else the nearest within two pixels.
function nearest(source, time, low, high) {
  const next = after(source.end, time, low, high), reach = 2 * (to - from) / width;
  if (next < high && source.start[next] - reach <= time) return next;
  return next > low && source.end[next - 1] + reach >= time ? next - 1 : -1;
}

const rowAt = y => y < AXIS ? undefined : rows[Math.floor((y - AXIS + scroller.scrollTop) / ROW)];
const laneName = (run, lane) => (run.ranks > 1 ? `rank ${lane.rank} ` : "") + lane.name;
const span = (start, end) => `${us(end - start)} us, from ${us(start)} to ${us(end)}`;

function describe(node, time) {
  const {run} = node, {path} = run;
  if (node.isPath) {
    const at = nearest(path, time, 0, path.end.length), lane = run.lanes[path.lane[at]];
    return at < 0 ? [] : [run.causes[path.cause[at]][0], span(path.start[at], path.end[at]), lane && `on ${laneName(run, lane)}`];
  }
  const hits = node.lanes.map(lane => [lane, nearest(run, time, lane.low, lane.high)]).filter(([, at]) => at >= 0);
  if (node.lanes.length > 1) {
    const lines = hits.slice(0, 12).map(([lane, at]) => `${laneName(run, lane)}: ${run.labels[run.label[at]][0]}`);
    return hits.length ? [`${node.name}: ${hits.length} of ${node.lanes.length} lanes busy at ${us(time)} us`, ...lines] : [];
  }
  const [lane] = node.lanes, at = !lane ? -1 : hits.length ? hits[0][1] : after(run.end, time, lane.low, lane.high);
  if (at < 0 || (!hits.length && (at === lane.high || run.start[at] - run.waits[at] > time))) return [];
  const [name, , detail] = run.labels[run.label[at]], other = run.lanes[run.waitedFor[at]];
  const wait = run.waits[at] > 0 && `${us(run.waits[at])} us for ${other ? laneName(run, other) : "a flag"}`;
  if (!hits.length) return [`waits ${wait}`, `before ${name} on ${laneName(run, lane)}`];
  const isCritical = path.lane[after(path.end, Math.min(time, run.end[at] - 1), 0, path.end.length)] === lane.node.first;
  return [name, detail, span(run.start[at], run.end[at]), `on ${laneName(run, lane)}`, wait && `after waiting ${wait}`,
    isCritical && "on the critical path"];
}

function hover(event) {
  const node = rowAt(event.offsetY), onName = (pointerX = event.offsetX) < NAMES;
  const lines = !node || node.open ? [] : onName ? [node.name.length > 24 && node.name] : describe(node, timeAt(pointerX));
  canvas.style.cursor = node && (onName ? node.children.length : node.isPath) ? "pointer" : onName ? "default" : "grab";
  tip.textContent = lines.filter(Boolean).join("\n");
  tip.hidden = !tip.textContent;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${event.clientY + (event.clientY + tip.offsetHeight + 24 < innerHeight ? 16 : -tip.offsetHeight - 8)}px`;
}

function click({offsetX, offsetY}) {
  const node = rowAt(offsetY), path = node?.run.path;
  if (node?.isPath && offsetX >= NAMES) {
    const lane = node.run.lanes[path.lane[nearest(path, timeAt(offsetX), 0, path.end.length)]];
    if (!lane) return;
    reveal(lane.node);
    layOut();
    const y = rows.indexOf(lane.node) * ROW - scroller.scrollTop;
    if (y > height - AXIS - ROW) scroller.scrollTop += y - height / 2;
  } else if (node?.children.length) {
    node.open = !node.open;
    layOut();
  }
}

function showCores() {
  let first = Infinity, last = 0;
  for (const run of data.runs) {
    for (const lane of run.lanes.filter(each => each.group.startsWith("core"))) {
      [first, last] = [Math.min(first, run.start[lane.low]), Math.max(last, run.end[lane.high - 1])];
    }
  }
  show(first - (last - first) / 100, (last - first) * 1.02);
}

function listen() {
  canvas.onpointerdown = event => {
    drag = {x: event.clientX, y: event.clientY, from, top: scroller.scrollTop, moved: false};
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = event => {
    if (!drag) return hover(event);
    drag.moved ||= Math.hypot(event.clientX - drag.x, event.clientY - drag.y) > 3;
    if (drag.moved) {
      scroller.scrollTop = drag.top - (event.clientY - drag.y);
      show(drag.from - (event.clientX - drag.x) / width * (to - from), to - from);
    }
  };
  canvas.onpointerup = event => {
    if (drag && !drag.moved) click(event);
    drag = null;
  };
  canvas.onpointerleave = canvas.onpointercancel = () => [tip.hidden, drag, pointerX] = [true, null, null];
  canvas.addEventListener("wheel", event => {
    if (event.offsetX < NAMES) return;
    event.preventDefault();
    const unit = event.deltaMode ? 30 : 1;
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) show(from + event.deltaX * unit / width * (to - from), to - from);
    else zoom(Math.exp(event.deltaY * unit / 400), event.offsetX);
  }, {passive: false});
  scroller.onkeydown = ({key, ctrlKey, metaKey}) => {
    const x = pointerX > NAMES ? pointerX : undefined, pan = share => show(from + share * (to - from), to - from);
    if (!ctrlKey && !metaKey) ({w: () => zoom(0.7, x), s: () => zoom(1 / 0.7, x), a: () => pan(-0.15), d: () => pan(0.15)})[key.toLowerCase()]?.();
  };
  scroller.onscroll = redraw;
  onresize = layOut;
  $("zoom-in").onclick = () => zoom(0.5);
  $("zoom-out").onclick = () => zoom(2);
  $("whole").onclick = () => show(0, whole);
  $("to-cores").onclick = showCores;
}

function addLegend() {
  const used = new Set(data.runs.flatMap(run => run.kindOf.map(at => kinds[at]))).add(data.wait);
  for (const [name, colour] of kinds.filter(kind => used.has(kind)).map(kind => data.styles[kind])) {
    const entry = $("legend").appendChild(document.createElement("span"));
    entry.appendChild(document.createElement("i")).style.background = colour;
    entry.append(name);
  }
}

// At first, the core that has most of the critical path is open.
function openCriticalCore({path, lanes, ranks}) {
  const times = new Map();
  path.lane.forEach((number, at) => {
    const core = lanes[number]?.group.startsWith("core") && lanes[number].node.parent;
    if (core) times.set(core, (times.get(core) ?? 0) + path.end[at] - path.start[at]);
  });
  const [core] = [...times].reduce((most, each) => each[1] > most[1] ? each : most, [null, 0]);
  if (core && ranks === 1) reveal(core.children[0]);
}

Promise.all(data.runs.map(tree)).then(made => {
  roots = made;
  if (roots.length === 1) openCriticalCore(data.runs[0]);
  $("to-cores").hidden = !data.runs.some(run => run.lanes.some(lane => lane.group.startsWith("core")));
  addLegend();
  listen();
  layOut();
  canvas.dataset.ready = "yes";
});
