"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const [BLUE, RED, GREY] = ["#0969da", "#cf222e", "#9aa4af"];
// JSON has no infinity, so it arrives as the largest float.
const INFINITE = 1e300;

function shown(id) {
  const element = document.getElementById(id);
  element.closest("section")?.removeAttribute("hidden");
  return element;
}

const figure = (x) => (x > INFINITE ? "not finite" : String(Number(x.toPrecision(2))));
// Plotly reads some tags in its labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const onLogScale = (x) => (x > 0 ? Math.min(x, 100) : null);

function table(id, headings, rows) {
  if (!rows?.length) return [];
  const element = shown(id);
  const line = (cells, tag) => {
    const row = element.insertRow();
    for (const text of cells) row.appendChild(document.createElement(tag)).textContent = text;
    return row;
  };
  line(headings, "th");
  return rows.map((cells) => line(cells, "td"));
}

function plot(id, traces, xaxis, yaxis, more = {}) {
  const layout = { xaxis, yaxis, margin: { l: 60, r: 10, t: 30, b: 45 }, legend: { orientation: "h", y: 1.14 } };
  return Plotly.react(shown(id), traces, { ...layout, ...more }, { displayModeBar: false, responsive: true });
}

function drawHistogram(number) {
  shown("tensor").value = number;
  const { histogram } = report.tensors[number];
  const bars = (name, color, y) => ({ name, y, x: histogram.centres, type: "bar", opacity: 0.6, marker: { color } });
  const traces = [bars("oracle", GREY, histogram.oracle), bars("found", BLUE, histogram.found)];
  plot("histogram", traces, { title: { text: "value" } }, { type: "log", dtick: 1, title: { text: "sampled elements" } }, { barmode: "overlay" });
}

function drawDepth(tensors) {
  const text = tensors.map((t) => plain(`${t.node} (${t.op})`));
  const series = (name, key, style) => ({
    name, text, y: tensors.map((t) => onLogScale(t[key])), connectgaps: true,
    hovertemplate: "%{text}<br>%{y:.2g}", ...style,
  });
  const faulty = new Set((report.culprits ?? []).map((culprit) => culprit.tensor));
  const marker = {
    color: tensors.map((t) => (faulty.has(t.name) ? RED : BLUE)),
    size: tensors.map((t) => (faulty.has(t.name) ? 12 : 5)),
  };
  const traces = [series("inherited", "total", { mode: "lines", line: { color: GREY } }), series("made", "made", { mode: "markers", marker })];
  const yaxis = { type: "log", exponentformat: "e", title: { text: "relative error" } };
  plot("depth", traces, { title: { text: "tensors, in the model's order" } }, yaxis).then((chart) =>
    chart.on("plotly_click", (event) => drawHistogram(event.points[0].pointIndex)),
  );
  const choice = shown("tensor");
  tensors.forEach((t, number) => choice.add(new Option(t.name, number)));
  choice.addEventListener("change", () => drawHistogram(choice.value));
  const first = tensors.findIndex((t) => t.name === report.culprits?.[0]?.tensor);
  drawHistogram(first < 0 ? tensors.length - 1 : first);
}

function drawCurve(points) {
  const marker = { size: points.map((p) => (p.chosen ? 15 : 8)), color: points.map((p) => (p.passed ? BLUE : RED)) };
  const trace = {
    x: points.map((p) => p.ms), y: points.map((p) => Math.min(p.error, 100)), text: points.map((p) => p.products),
    mode: "lines+markers", marker, line: { color: GREY }, hovertemplate: "%{text}<br>%{x:.3g} ms, error %{y:.2g}<extra></extra>",
  };
  const budget = { type: "line", xref: "paper", x0: 0, x1: 1, y0: report.limit, y1: report.limit, line: { color: RED, dash: "dot" } };
  plot("curve", [trace], { title: { text: "latency (ms)" } }, { rangemode: "tozero", title: { text: "error" } }, { shapes: report.limit ? [budget] : [] });
}

shown("verdict").textContent = report.compared === false ? "NOT COMPARED" : report.passed ? "PASSED" : "FAILED";
shown("verdict").classList.toggle("passed", report.passed);
shown("model").textContent = report.model;
document.title = `tensorkiln: ${report.model}`;
shown("summary").textContent = [report.target, report.precision, report.data && `data: ${report.data}`, report.witness, ...(report.notes ?? [])]
  .filter(Boolean)
  .join(" · ");
table("outputs", ["output", "error", "limit", "", ""], report.outputs?.map((o) => [o.name, figure(o.error), figure(o.limit), o.passed ? "ok" : "WRONG", o.note]));
table(
  "culprits",
  ["node", "operator", "error made", "in the outputs", "cause", "cure"],
  report.culprits?.map((c) => [c.node, c.op, figure(c.error), figure(c.effect), [c.cause, c.detail].filter(Boolean).join(": "), c.cure]),
);
if (report.curve?.length) drawCurve(report.curve);
if (report.tensors?.length) drawDepth(report.tensors);
const rows = table(
  "kernels",
  ["step", "ONNX nodes", "precision", "why", "ms"],
  report.kernels?.map((k, step) => [step, k.nodes.map(([name, op]) => `${name} (${op})`).join(", ") || "(copy)", k.precision, k.why, k.ms.toFixed(4)]),
);
document.getElementById("search").addEventListener("input", (event) => {
  for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(event.target.value.toLowerCase());
});
