// The five steps of a site's web app. labeller.js has the labelling view and `element`.
"use strict";

const main = document.getElementById("main");
const client = sessionStorage.client ??= Math.random().toString(36).slice(2);
let site, labeller, visit;

async function send(path, body) {
  const request = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The site's server does not answer. Check that it is still running, and that you are connected.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}
const api = async (path, body) => (await send(`api/${path}`, body)).json();

const tag = name => (className, ...children) => element(name, { className }, ...children);
const [div, p, span] = ["div", "p", "span"].map(tag);
const heading = (level, text) => element(`h${level}`, {}, text);
const link = (href, text, primary) => element("a", { href, className: primary ? "button primary" : "button" }, text);
const percent = (fraction, digits = 0) => `${(100 * fraction).toFixed(digits)}%`;
const exactPercent = fraction => `${+(100 * fraction).toFixed(7)}%`;
const points = fraction => `${Math.round(100 * fraction) < 0 ? "−" : "+"}${Math.abs(Math.round(100 * fraction))}`;
const warnings = messages => messages.map(message => p("alert", message));
const figure = ({ value, low, high }, digits = 0) =>
  span("figure", element("b", {}, percent(value, digits)), span("note", ` (${(100 * low).toFixed(digits)} to ${percent(high, digits)})`));
const table = (className, header, rows) => element("table", { className },
  element("thead", {}, element("tr", {}, header.map(text => element("th", {}, text)))),
  element("tbody", {}, rows.map(row => element("tr", {}, row.map(cell => element("td", {}, cell))))));
const picture = (image, size) => `images/${image}/${size}`;
const inUse = () => element("b", { className: "good figure" }, "In use");
const tell = (title, message) => openDialog("", title, [], p("", message));

/** A button that is disabled while its request is under way, and that shows what went wrong. */
function action(text, work, { primary = false, busy = text } = {}) {
  const button = element("button", { className: primary ? "primary" : "", type: "button" }, text);
  button.onclick = async () => {
    Object.assign(button, { disabled: true, textContent: busy });
    try { await work(); } catch (error) { tell("That did not work", error.message); }
    Object.assign(button, { disabled: false, textContent: text });
  };
  return button;
}

function bar(className, estimate) {
  const range = element("span"), dot = element("i");
  const made = element("div", { className: `bar ${className}`, "aria-hidden": true }, range, dot);
  made.move = ({ value, low, high }) => {
    Object.assign(range.style, { left: percent(low, 1), width: percent(high - low, 1) });
    Object.assign(dot, { hidden: value === undefined }).style.left = percent(value ?? 0.5, 1);
  };
  made.move(estimate);
  return made;
}

/** Runs `work` again if it is asked for meanwhile, but never twice at once. */
function oneAtATime(work) {
  let running = false, wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    for (running = true; wanted;) {
      await new Promise(resolve => setTimeout(resolve, 200));  // The next image is drawn first.
      wanted = false;
      await work();
    }
    running = false;
  };
}

function tally(counts) {
  const others = [[counts.new_class, "in new classes"], [counts.none_of_these, "none of these"], [counts.skipped, "not sure"]];
  return [counted(counts.labelled, "label"), ...others.filter(([count]) => count).map(([count, text]) => `${count} ${text}`)].join(" · ");
}

async function refreshStatus() {
  site = await api("status");
  document.title = `${site.name} · afield`;
  document.getElementById("name").textContent = site.name;
  document.getElementById("version").textContent = `Using version ${site.current}`;
}

async function comparePage() {
  const found = site.comparison, shifted = found.verdict === "shifted", differences = Object.values(found.differences);
  const fractions = Object.entries(found.predictions).sort((a, b) => b[1] - a[1]).slice(0, 12);
  return div("page",
    heading(2, shifted ? "These images differ from the training images" : "These images look like the training images"),
    p("lead", shifted
      ? "The model may make more mistakes here. Label some images to find out, and to adapt the model to this site."
      : "That is a good sign, but it does not show that the model is right. Label some images to find out."),
    differences.length > 0 && p("", `Compared with the training images, they are ${new Intl.ListFormat("en").format(differences)}.`),
    warnings([...found.warnings, ...site.warnings]),
    div("row", link("#label", site.labels.fit.labelled ? "Go on labelling" : "Start labelling", true)),
    heading(3, `Some of the site's ${counted(site.images, "image")}`),
    div("gallery examples", (await api("examples")).map(image => element("button", { onclick: () => openZoom(picture(image, "full"), picture(image, "")) },
      element("img", { src: picture(image, "thumbnail"), alt: "Enlarge this image" })))),
    heading(3, "What the original model says they are"),
    table("fractions", ["Class", "", "Images"], fractions.map(([name, value]) => [name, bar("solid", { low: 0, high: value }), percent(value)])),
    await boxedExamples());
}

/** Closed at first, since these images may yet be labelled. */
async function boxedExamples() {
  const found = await api("boxes");
  return found.length > 0 && element("details", { id: "boxes" }, element("summary", {}, "Where the original model finds something"),
    p("note", "Its surest finds at this site, with the deciding parts boxed and enlarged. If you will label, look afterwards, so that they do not sway you."),
    found.map(({ image, label }) => element("figure", {}, element("figcaption", {}, label),
      element("img", { loading: "lazy", src: picture(image, "boxes"), alt: "The image, with boxes", onclick: () => openZoom(picture(image, "boxes")) }))));
}

async function labellingPage(purpose, box, changed) {
  const item = ({ image, status, label }) => ({
    image, status, label, picture: picture(image, "view"), full: picture(image, "full"), detail: picture(image, ""), thumbnail: picture(image, "thumbnail"),
  });
  const items = (await api(`samples/${purpose}`)).map(item);
  return new Labeller({
    classes: site.classes, multiLabel: site.multi_label, added: site.new_classes, items, changed, extra: box,
    save: ({ image, status, label }) => api("labels", { image, status, label, client }),
    addClass: name => api("classes", { name }),
    async more() {
      const have = [...items.filter(each => each.status === "waiting"), ...this.unsaved].map(each => each.image);
      return (await api(`samples/${purpose}`, { client, have })).map(item);
    },
    finished: () => [heading(2, "No images are left for this step"), p("", "The others are kept for another step, or are with another person who is labelling.")],
  });
}

function fitPage() {
  const unknown = { low: 0, high: 1 };
  const bars = { before: bar("", unknown), after: bar("new", unknown) }, figures = { before: span(""), after: span("") };
  const names = { before: span("", "Model in use"), after: span("", "Adapted with your labels") };
  const count = span("note"), advice = div(""), next = div("row");
  const box = element("section", { id: "estimate", className: "box estimate" },
    div("row spread", heading(3, "Accuracy here"), count),
    ["before", "after"].flatMap(side => [div("row spread", names[side], figures[side]), bars[side]]), advice, next,
    element("details", { className: "note" }, element("summary", {}, "How to read this"),
      p("", "Accuracy is how often the model is right, with every class counting equally and no threshold. The dot is the estimate, and the band is where the true figure is likely to be (95%). The band narrows as you label. An image is never scored by a model that learnt from it.")));
  const update = oneAtATime(async () => {
    try {
      const [found] = await Promise.all([api("estimate"), refreshStatus()]);
      const isInUse = found?.unchanged, counts = site.labels.fit;
      count.textContent = tally(counts);
      for (const side of ["before", "after"]) {
        bars[side].move(found?.measured ? found[side] : unknown);
        figures[side].replaceChildren(found?.measured ? figure(found[side]) : span("note", "not known yet"));
      }
      const [title, colour] = isInUse ? ["The model in use has learnt all these labels.", "good"] : {
        use: [`The adapted model is ${found?.gain.low > 0 ? "" : "probably "}better.`, "good"], keep: ["Keep the model in use.", ""],
      }[found?.advice] ?? ["Label more images.", "unsure"];
      const gain = found?.measured && !isInUse && ` Gain: ${points(found.gain.value)} points (${points(found.gain.low)} to ${points(found.gain.high)}).`;
      advice.replaceChildren(p("", element("b", { className: colour }, title), gain || (found ? "" : " The estimate appears after the first labels.")));
      if (found && !found.measured) advice.append(p("note", found.reason));
      if (found ? found.left_out : counts.new_class + counts.none_of_these) advice.append(p("note", "The model learns a new class once it has three labels, and never learns “none of these”. These figures leave out what it does not learn."));
      if (site.not_asked < 100 && site.labels.test.labelled < 30) advice.append(p("note", `Only ${counted(site.not_asked, "image")} ${site.not_asked === 1 ? "is" : "are"} left. Keep some for the test.`));
      const use = action(found?.advice === "use" ? "Use the adapted model" : "Use it anyway", async () => {
        const hadRule = site.rule;
        await api("update", {});
        await update();
        if (hadRule) tell("Choose the threshold again", "The earlier threshold does not suit the adapted model, so it was removed.");
      }, { primary: found?.advice === "use", busy: "Saving…" });
      next.replaceChildren(...(!found?.measured ? [] : isInUse || found.advice === "keep" ? [link("#threshold", "Next step", true)] : [use]));
    } catch (error) { advice.replaceChildren(p("bad", error.message)); }
  });
  update();
  return labellingPage("fit", box, update);
}

function heldOutPage(purpose, step, title, reason, next) {
  const count = p("note"), classes = p("note");
  const update = oneAtATime(async () => {
    await refreshStatus().catch(() => {});
    const counts = site.labels[purpose];
    count.textContent = tally(counts);
    classes.textContent = Object.entries(counts.classes).slice(0, 20).map(([name, number]) => `${name}: ${number}`).join(" · ");
  });
  update();
  return labellingPage(purpose, div("box estimate", heading(3, title), p("", reason), count, classes, link(`#${step}`, next, true)), update);
}

function ruleInWords() {
  const parts = Object.entries(site.rule?.thresholds ?? {}).map(([name, at]) => `predicts “${name}” from a probability of ${+(100 * at).toPrecision(5)}%`);
  if (site.rule?.max_novelty) parts.push("marks images that seem to be of none of its classes");
  if (site.rule?.min_confidence) parts.push(`asks for a review below a confidence of ${percent(site.rule.min_confidence, 1)}`);
  const plain = site.multi_label ? "has the thresholds that it was trained with" : "has no threshold: it predicts the likeliest class";
  return `Version ${site.current} ${parts.join(", and ") || plain}.`;
}

async function thresholdPage() {
  const counts = site.labels.calibration, rows = div("");
  const chosen = element("select", { id: "class" }, site.classes.map(name => element("option", {}, name)));
  chosen.selectedIndex = Math.max(site.classes.indexOf(Object.keys(site.rule?.thresholds ?? {})[0]), 0);
  async function fill() {
    const name = site.classes[chosen.selectedIndex];
    const found = await api("thresholds", { name }).catch(error => error);
    if (found instanceof Error) return rows.replaceChildren(p("alert", found.message));
    let plain = site.versions[site.current - 1];
    while (plain.kind === "calibrated") plain = site.versions[plain.parent - 1];
    const choose = threshold => threshold === null ? api("current", { version: plain.number }) : api("threshold", { name, threshold });
    const use = threshold => (threshold === null ? !site.rule : site.rule?.thresholds[name] === threshold) ? inUse()
      : (threshold !== null || !plain.details.rule) && action("Use", async () => { await choose(threshold); await route(); }, { busy: "Saving…" });
    // A threshold that finds fewer, with no fewer false alarms, is never the one to choose.
    const isWorse = (row, other) => row.recall.value < other.recall.value && row.false_alarms.value >= other.false_alarms.value;
    const useful = found.filter(row => row.threshold === null || row.threshold === site.rule?.thresholds[name] || !found.some(other => isWorse(row, other)));
    rows.replaceChildren(
      table("", ["Threshold", "Found", "False alarms", ""], useful.map(row =>
        [row.threshold === null ? site.multi_label ? "As trained" : "None" : exactPercent(row.threshold), [figure(row.recall), bar("new", row.recall)], [figure(row.false_alarms), bar("", row.false_alarms)], use(row.threshold)])),
      p("note", `Found (recall) is the percentage of all “${name}” images that the model calls “${name}”. False alarms is the percentage of all other images that it calls “${name}”. The ranges are 95% intervals, and narrow with more labels.`));
  }
  chosen.onchange = fill;
  if (counts.labelled) await fill();
  return div("page",
    heading(2, "Choose a threshold"),
    p("lead", "If missing one class is costly, let the model report it sooner. It then finds more, and raises more false alarms. You can skip this step."),
    p("", ruleInWords()),
    div("row", link("#threshold/label", counts.labelled ? "Label more images" : "Label images for this step", !counts.labelled), link("#test", "Next step"), span("note", tally(counts))),
    counts.labelled > 0 && [element("label", { className: "row" }, "The class that must be found", chosen), rows].flat());
}

async function testPage() {
  const counts = site.labels.test, result = div("");
  const fields = [["balanced_accuracy", "Accuracy, all classes counting equally"], ...site.classes.map(name => [`recall:${name}`, `Finds “${name}”`])].map(([metric, text]) => {
    const stored = site.criteria.find(each => each.startsWith(`${metric}>=`));
    const input = element("input", { type: "number", min: 0, max: 100, step: "any", value: stored ? +(100 * stored.slice(metric.length + 2)).toFixed(4) : "" });
    return { metric, input, label: element("label", {}, span("", text), span("figure", "at least ", input, " %")) };
  });
  const others = site.criteria.filter(each => !fields.some(({ metric }) => each.startsWith(`${metric}>=`)));
  const run = action("Test the model", async () => {
    if (!form.reportValidity()) return;
    const given = fields.filter(({ input }) => input.value).map(({ metric, input }) => `${metric}>=${+(input.value / 100).toFixed(6)}`);
    result.replaceChildren(...testResult(await api("test", { require: [...given, ...others] })));
    result.scrollIntoView({ behavior: "smooth" });
  }, { primary: true, busy: "Testing…" });
  const form = element("form", { onsubmit: event => { event.preventDefault(); run.click(); } },
    heading(3, "What must it achieve?"), p("note", "Decide before you see the result. Leave a box empty if it does not matter."),
    div("criteria", fields.map(({ label }) => label)), others.length > 0 && p("note", `Also required: ${others.join(", ")}`), run);
  return div("page",
    heading(2, `Test version ${site.current}`),
    p("lead", "The test uses images that no other step has seen, so it shows how the model will do on new images from this site."),
    div("row", link("#test/label", counts.labelled ? "Label more test images" : "Label test images", !counts.labelled), span("note", tally(counts))),
    counts.labelled > 0 && [form, result]);
}

function testResult(found) {
  const words = { pass: ["Pass", "good"], fail: ["Fail", "bad"], "too few images": ["Too few images", "unsure"] };
  const verdict = name => element("b", { className: words[name][1] }, words[name][0]);
  const summary = { pass: "The model meets every requirement.", fail: "The model misses a requirement.", "too few images": "Label more test images to settle this." }[found.verdict];
  const [domain] = Object.keys(found.images), left = new Set(found.criteria);
  const row = (name, metric, value, interval) => {
    const judged = found.criteria.find(each => each.criterion.startsWith(`${metric}>=`) || each.criterion === metric);
    const estimate = interval && { value, low: interval[0], high: interval[1] };
    left.delete(judged);
    return [name, estimate ? [figure(estimate), bar("new", estimate)] : span("note", "no images"),
      judged && [verdict(judged.verdict), judged.criterion !== metric && div("note", `needs ${exactPercent(judged.criterion.slice(metric.length + 2))}`)]];
  };
  const rows = [
    row("Accuracy, all classes counting equally", "balanced_accuracy", found.balanced_accuracy[domain], found.interval[domain].balanced_accuracy),
    ...site.classes.map(name => row(`Finds “${name}”`, `recall:${name}`, found.by_class[domain][name]?.sensitivity, found.by_class[domain][name]?.interval?.sensitivity))];
  rows.push(...[...left].map(each => row(each.criterion, each.criterion, each.value, each.interval)));
  return [
    heading(3, `Result on ${counted(found.images[domain], "image")}`),
    summary && element("p", { id: "verdict", className: "box lead" }, verdict(found.verdict), `. ${summary}`),
    table("", ["Measure", "Result (95% interval)", ""], rows),
    p("note", "A requirement passes only if the whole interval meets it."),
    ...warnings(found.warnings),
    div("row", link("#download", "Next step", true)),
  ].filter(Boolean);
}

function download(text, path, name, primary) {
  return action(text, async () => {
    const file = await (await send(`download/${path}`, {})).blob();
    element("a", { href: URL.createObjectURL(file), download: `${site.name}-${name}` }).click();
  }, { primary, busy: "Preparing…" });
}

function downloadPage() {
  const card = (title, text, control) => div("box", heading(3, title), p("note", text), control), version = `version-${site.current}`;
  const about = each => [
    element("b", {}, `Version ${each.number}`), div("", each.description),
    div("note", `${new Date(each.created).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" })} · model ${each.model_id}`)];
  return div("page",
    heading(2, `Download version ${site.current}`), p("", ruleInWords()),
    div("downloads",
      card("Acceptance report", "The test's result, with pictures of the mistakes and a place to sign.",
        site.labels.test.labelled ? download("Download the report", "report.html", `${version}-report.html`, true) : link("#test", "Test the model first")),
      card("Model", "One ONNX file, with its classes and threshold. Preparing it can take a minute.", download("Download the model", "model.onnx", `${version}.onnx`, true)),
      card("Description", "The model's classes and input as JSON, for programs that cannot read them from the ONNX file.", download("Download the description", "model.onnx.json", `${version}.onnx.json`)),
      card("Labels", "Every answer so far, as a table for a spreadsheet.", download("Download the labels", "labels.csv", "labels.csv"))),
    heading(3, "Versions"),
    table("", ["Every version is kept", ""], site.versions.toReversed().map(each => [about(each),
      each.number === site.current ? inUse() : action("Use", async () => { await api("current", { version: each.number }); await route(); })])));
}

const pages = {
  compare: comparePage, label: fitPage, threshold: thresholdPage, test: testPage, download: downloadPage,
  "threshold/label": () => heldOutPage("calibration", "threshold", "Labels for the threshold", "The model does not learn from these. Aim for 30 or more of the class that must be found.", "See the thresholds"),
  "test/label": () => heldOutPage("test", "test", "Labels for the test", "The model does not learn from these. Aim for 30 or more of each class.", "Go to the test"),
};

async function route() {
  const name = Object.hasOwn(pages, location.hash.slice(1)) ? location.hash.slice(1) : "compare", turn = visit = { name, again: visit?.name === name };
  await labeller?.flushing;
  if (labeller?.failed) {  // Leaving would lose the answers that are not saved.
    history.replaceState(null, "", `#${labeller.page}`);
    return tell("Some answers are not saved", "Press “Try again” first.");
  }
  labeller?.close();
  labeller = undefined;
  document.querySelector("dialog")?.close();
  for (const step of document.querySelectorAll("nav a")) {
    step.ariaCurrent = step.hash === `#${name.split("/")[0]}` ? "step" : null;
    step.blur();
  }
  let page;
  try {
    await refreshStatus();
    page = await pages[name]();
  } catch (error) { page = div("page", p("alert", error.message), action("Try again", route)); }
  if (turn !== visit) return page.close?.();
  if (page instanceof Labeller) labeller = Object.assign(page, { page: name });
  main.replaceChildren(labeller?.root ?? page);
  if (!turn.again) scrollTo(0, 0);
}

addEventListener("hashchange", route);
route();
