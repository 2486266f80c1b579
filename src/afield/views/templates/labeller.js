// The labelling view, shared by a site's web app and the mailed label.html.
"use strict";

/** An element. Children that are strings become text nodes, so users' text is never markup. */
function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") made.setAttribute(name, value);
    else made[name] = value;
  }
  made.append(...children.flat().filter(child => child || child === 0));
  return made;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function openDialog(className, title, tools, ...content) {
  const close = element("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const heading = element("div", { className: "row spread" }, element("h2", {}, title), element("div", { className: "row" }, tools, close));
  const dialog = element("dialog", { className, "aria-label": title }, heading, content);
  // The browser gives the focus back to the button that opened it, where Space would press it again.
  dialog.onclose = () => { dialog.remove(); if (document.activeElement.matches("button:not(:focus-visible)")) document.activeElement.blur(); };
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** An image at its full size, to be enlarged further and dragged about.
 *  If it is a slide's overview, `detail` + "size" and "region" give what is in view more finely. */
function openZoom(url, detail) {
  const image = element("img", { src: url, alt: "The image, enlarged", draggable: false });
  const sheet = element("div", {}, image), viewport = element("div", { className: "viewport", tabIndex: 0 }, sheet);
  const size = element("span", { className: "note" }, "Loading…");
  let scale = 1, width, height, waiting, wanted;
  const fitting = () => Math.min(viewport.clientWidth / width, viewport.clientHeight / height);
  function sharpen() {
    if (width === image.naturalWidth || width * scale * devicePixelRatio <= image.naturalWidth) return image.nextSibling?.remove();
    const [left, top] = [viewport.scrollLeft, viewport.scrollTop].map(x => Math.floor(x / scale));
    const right = Math.min(width, Math.ceil(left + 1 + viewport.clientWidth / scale)), bottom = Math.min(height, Math.ceil(top + 1 + viewport.clientHeight / scale));
    const side = Math.ceil(Math.max(right - left, bottom - top) * scale * devicePixelRatio);
    const part = wanted = element("img", { src: `${detail}region?${new URLSearchParams({ left, top, right, bottom, side })}`, alt: "", draggable: false });
    Object.assign(part.style, { left: `${100 * left / width}%`, top: `${100 * top / height}%`, width: `${100 * (right - left) / width}%` });
    part.onload = () => { if (part === wanted) { image.nextSibling?.remove(); sheet.append(part); } };
  }
  const soon = viewport.onscroll = () => { clearTimeout(waiting); waiting = setTimeout(sharpen, 150); };
  function zoom(to) {
    const x = (viewport.scrollLeft + viewport.clientWidth / 2) / viewport.scrollWidth;
    const y = (viewport.scrollTop + viewport.clientHeight / 2) / viewport.scrollHeight;
    scale = Math.min(Math.max(to, Math.min(fitting(), 1)), Math.max(8, 4 * fitting()));
    sheet.style.width = `${width * scale}px`;
    viewport.scrollTo(x * viewport.scrollWidth - viewport.clientWidth / 2, y * viewport.scrollHeight - viewport.clientHeight / 2);
    size.textContent = `${width} × ${height} at ${Math.round(100 * scale)}%`;
    soon();
  }
  const tool = (text, name, to) => element("button", { onclick: () => zoom(to()), "aria-label": name }, text);
  const tools = [tool("−", "Zoom out", () => scale / 1.5), tool("+", "Zoom in", () => scale * 1.5), tool("Fit", "Fit", fitting), tool("100%", "Full size", () => 1)];
  const dialog = openDialog("wide", "Zoom", tools, viewport, size);
  const stated = detail ? fetch(`${detail}size`).then(response => response.json()).catch(() => [0]) : [0];
  image.onload = async () => {
    const own = [image.naturalWidth, image.naturalHeight], isSlide = Math.max(...await stated) > Math.max(...own);
    [width, height] = isSlide ? await stated : own;
    zoom(isSlide ? fitting() : Math.max(1, fitting()));
  };
  image.onerror = () => { size.textContent = "The image cannot be loaded."; };
  viewport.onpointermove = event => { if (event.pointerType === "mouse" && event.buttons) viewport.scrollBy(-event.movementX, -event.movementY); };
  viewport.onkeydown = event => { if (event.key === " ") { event.preventDefault(); if (!event.repeat) dialog.close(); } };
  viewport.focus();
}

/** A key for each class. "grade 2" gets 2, and no key is a digit or letter that names another class. */
function classKeys(classes, added) {
  const words = name => name.toLowerCase().match(/\p{L}+|\p{N}+/gu) ?? [];
  const keys = new Map(), all = [...classes, ...added];
  if (classes.length > 20) return keys;
  for (const [batch, known] of [[classes, classes], ...added.map((name, at) => [[name], all.slice(0, classes.length + at + 1)])]) {
    const named = known.flatMap(name => [...new Set(words(name))]), taken = () => [...keys.values()];
    const isOwn = word => /^[a-z0-9]$/.test(word) && named.indexOf(word) === named.lastIndexOf(word) && !taken().includes(word);
    for (const name of batch) if (words(name).some(isOwn)) keys.set(name, words(name).find(isOwn));
    const pool = [...(named.some(word => /\d/.test(word)) ? "" : "1234567890"), ..."abcdefghijklmnopqrstuvwxyz"];
    for (const name of batch) if (!keys.has(name)) keys.set(name, pool.find(key => !named.includes(key) && !taken().includes(key)));
  }
  return keys;
}

/**
 * Options:
 *   classes, added   the model's class names, and the new ones
 *   multiLabel       an image gets any number of classes: its label joins them by "|", or is "(none)"
 *   items            [{picture, thumbnail, full, detail, status, label}]; status is "waiting" until answered
 *   save(item)       stores an answer; the answer counts as saved once its promise resolves
 *   addClass(name)   stores a new class, and may return the spelling to use
 *   more()           further items, or none when the images have run out
 *   finished()       what to show after the last image
 *   extra            an element to show below the buttons
 *   changed()        called whenever all answers so far are saved
 */
class Labeller {
  // An answer sooner than this after an image appears was meant for the one before.
  static MILLISECONDS_TO_SEE = 250;
  static AHEAD = 3;

  constructor(options) {
    Object.assign(this, { added: [], changed() {}, history: [], unsaved: [], loaded: new Map(), seen: false }, options);
    this.exhausted = !this.more;
    this.build();
    this.listeners = new AbortController();
    const { signal } = this.listeners;
    document.addEventListener("keydown", event => this.onKey(event), { signal });
    addEventListener("beforeunload", event => { if (this.unsaved.length) event.preventDefault(); }, { signal });
    this.show(this.nextWaiting(-1));
  }

  close() { this.listeners.abort(); }

  build() {
    this.stage = element("div", { className: "stage" });
    this.position = element("span", { id: "position", className: "note" });
    this.search = element("input", { id: "search", placeholder: "Type a class", "aria-label": "Find a class", autocomplete: "off", oninput: () => this.render() });
    this.classList = element("div", { id: "classes", className: "classes" });
    this.last = element("span", { id: "last", role: "status" });
    this.lastPicture = element("div");
    this.problem = element("div", { className: "alert", role: "alert", hidden: true });
    this.none = this.button("none", "-", "None of these", () => this.answerNone());
    this.confirm = this.button("confirm", "Enter", "Save and go on", () => this.answerChosen());
    this.skip = this.button("skip", "→", "Not sure", () => this.answer("skipped"));
    this.undoButton = this.button("undo", "⌫", "Undo", () => this.undo());
    this.panel = element("div", { className: "panel" },
      element("div", { className: "row spread" }, element("h2", {}, this.multiLabel ? "Choose all that apply" : "What is this?"), this.position),
      this.problem, this.search, this.classList, this.multiLabel && this.confirm,
      element("div", { className: "others" }, this.skip, this.none, !this.multiLabel && this.button("new", "+", "New class", () => this.askForClass())),
      element("div", { className: "last" }, this.lastPicture, this.last, this.undoButton, this.button("overview", "", "Overview", () => this.overview())),
      this.extra);
    this.root = element("div", { className: "labeller" }, this.stage, this.panel);
    this.buildClasses();
  }

  buildClasses() {
    this.keys = classKeys(this.classes, this.added);
    this.search.hidden = this.keys.size > 0;
    this.buttons = new Map([...this.classes, ...this.added].map(name =>
      [name, this.button("", this.keys.get(name) !== name && this.keys.get(name), name, () => this.choose(name))]));
    this.classList.style.setProperty("--longest", Math.max(...[...this.buttons.keys()].map(name => name.length)));
    this.classList.replaceChildren(...this.buttons.values());
  }

  button(id, key, text, action) {
    return element("button", {
      ...(id && { id }),
      onmousedown: event => event.preventDefault(),  // With the focus, Space or Enter would press it again.
      onclick: event => { if (event.detail < 2) action(); },
    }, key && element("kbd", { "aria-hidden": true }, key), element("span", {}, text));
  }

  get item() { return this.items[this.at]; }

  nextWaiting(after) {
    const waiting = item => item.status === "waiting" && !item.broken;
    const found = [this.items.findIndex((item, at) => at > after && waiting(item)), this.items.findIndex(waiting)];
    return found.find(at => at >= 0) ?? this.items.length;
  }

  load(item) {
    if (!this.loaded.has(item)) {
      const image = element("img", { id: "picture", alt: "The image to label", src: item.picture, onclick: () => this.zoom() });
      this.loaded.set(item, image.decode().then(() => image, () => null));
      if (this.loaded.size > 4 * Labeller.AHEAD) this.loaded.delete(this.loaded.keys().next().value);
    }
    return this.loaded.get(item);
  }

  async show(at) {
    const turn = this.turn = Symbol(), item = this.items[this.at = at];
    const say = (id, ...content) => this.stage.replaceChildren(element("div", { id, className: "message" }, ...content));
    this.seen = false;
    this.chosen = new Set(item?.label?.split("|").filter(name => this.buttons.has(name)));
    this.search.value = "";
    this.render();
    if (!item) {
      this.prefetch();
      return this.exhausted ? say("done", ...this.finished()) : say("loading", "Loading…");
    }
    const slow = setTimeout(() => { if (turn === this.turn) say("loading", "Loading…"); }, 100);
    const loading = this.load(item);
    this.prefetch();
    const image = await loading;
    clearTimeout(slow);
    if (turn !== this.turn) return;
    item.broken = !image;
    if (!image) {
      this.loaded.delete(item);
      return say("broken", element("p", {}, "This image cannot be loaded. Its file may have moved, or the connection was lost."), element("div", { className: "row" },
        this.button("", "", "Try again", () => this.show(at)), this.button("", "", "Go to the next image", () => this.show(this.nextWaiting(at)))));
    }
    const enlarge = this.button("zoom", "Space", "Zoom", () => this.zoom());
    enlarge.className = "enlarge";
    // A tiny image that fills the screen is only a blur.
    image.style.maxWidth = image.style.maxHeight = `${Math.max(image.naturalWidth, image.naturalHeight, 28) * 10}px`;
    this.stage.replaceChildren(image, enlarge);
    if (!this.search.hidden && matchMedia("(hover: hover)").matches) this.search.focus({ preventScroll: true });
    requestAnimationFrame(() => setTimeout(() => {
      if (turn === this.turn) { this.seen = true; this.render(); }
    }, Labeller.MILLISECONDS_TO_SEE));
  }

  async prefetch() {
    const ahead = this.items.filter((item, at) => at > this.at && item.status === "waiting");
    ahead.slice(0, Labeller.AHEAD).forEach(item => this.load(item));
    if (this.exhausted || this.fetching || ahead.length >= Labeller.AHEAD) return;
    this.fetching = true;
    try {
      const known = new Set(this.items.map(item => item.picture));
      const further = (await this.more()).filter(item => !known.has(item.picture)), wasEmpty = !this.item;
      this.items.push(...further);
      this.exhausted = !further.length;
      this.fetching = false;
      if (wasEmpty) this.show(this.nextWaiting(-1));
      else this.prefetch();
    } catch (error) {
      this.fetching = false;
      if (!this.item) this.report(error.message, () => this.prefetch());
    }
  }

  render() {
    const item = this.item, wanted = this.search.value.trim().toLowerCase();
    const mark = (button, chosen) => {
      button.disabled = !item;
      button.setAttribute("aria-disabled", !this.seen || Boolean(this.failed));
      button.setAttribute("aria-pressed", chosen);
    };
    for (const [name, button] of this.buttons) {
      button.hidden = !name.toLowerCase().includes(wanted);
      mark(button, this.multiLabel ? this.chosen.has(name) : item?.status === "labelled" && item.label === name);
    }
    mark(this.none, this.multiLabel ? item?.label === "(none)" && !this.chosen.size : item?.status === "none of these");
    this.confirm.disabled = !this.chosen.size;
    mark(this.skip, item?.status === "skipped");
    this.position.textContent = !item ? "" : `Image ${this.at + 1}${this.more ? "" : ` of ${this.items.length}`}`;
    const last = this.history.at(-1)?.item;
    this.undoButton.disabled = this.lastPicture.hidden = !last;
    if (last) (this.lastPicture.firstChild ?? this.lastPicture.appendChild(element("img", { alt: "" }))).src = last.picture;
    const state = this.failed ? "Not saved" : this.unsaved.length ? "Saving…" : this.savedText ?? "Saved";
    this.last.replaceChildren(...(last ? [element("b", {}, Labeller.describe(last)), element("br"), element("span", { className: "note" }, state)] : []));
  }

  static describe(item) {
    return item.status === "labelled" ? item.label : { skipped: "Not sure", waiting: "No answer yet", "none of these": "None of these" }[item.status];
  }

  /** Of several labels, each is switched on and off, and the choice is then confirmed. */
  choose(name) {
    if (!this.multiLabel) return this.answer("labelled", name);
    if (!this.seen) return;
    if (!this.chosen.delete(name)) this.chosen.add(name);
    this.search.value = "";
    this.render();
  }

  answerChosen() { if (this.chosen.size) this.answer("labelled", this.classes.filter(name => this.chosen.has(name)).join("|")); }

  answerNone() { return this.multiLabel ? this.answer("labelled", "(none)") : this.answer("none of these"); }

  answer(status, label = null) {
    const box = this.stage.getBoundingClientRect(), middle = box.top + box.height / 2;
    if (!this.seen || this.failed || middle < 0 || middle > innerHeight) return;
    this.change(status, label);
    this.show(this.nextWaiting(this.at));
  }

  change(status, label) {
    const item = this.item;
    this.history.push({ item, status: item.status, label: item.label });
    this.store(Object.assign(item, { status, label }));
  }

  undo() {
    if (!this.history.length) return;
    const { item, status, label } = this.history.pop();
    this.store(Object.assign(item, { status, label }));
    this.show(this.items.indexOf(item));
  }

  store(item) {
    if (this.unsaved.push({ ...item }) === 1) this.flushing = this.flush();
  }

  /** Answers are saved one at a time and in order. After a failure no more are taken. */
  async flush() {
    this.failed = false;
    try {
      for (; this.unsaved.length; this.unsaved.shift()) await this.save(this.unsaved[0]);
      this.changed();
    } catch (error) {
      this.failed = true;
      this.report(`${counted(this.unsaved.length, "answer")} not saved. ${error.message}`, () => { this.flushing = this.flush(); });
    }
    this.render();
  }

  report(message, retry) {
    this.problem.hidden = false;
    this.problem.replaceChildren(element("p", {}, message), this.button("retry", "", "Try again", () => { this.problem.hidden = true; retry(); }));
  }

  zoom() { if (this.item && !this.item.broken) openZoom(this.item.full ?? this.item.picture, this.item.detail); }

  askForClass() {
    const name = element("input", { required: true, maxLength: 100, "aria-label": "Name of the new class", value: this.search.value, autocomplete: "off" });
    const note = element("p", { className: "note", role: "status" }, "Name a kind of thing that is not in the list. The image on screen gets this label.");
    const form = element("form", {}, note, name, element("button", { className: "primary" }, "Add the class"));
    const dialog = openDialog("", "New class", [], form), item = this.item;
    form.onsubmit = async event => {
      event.preventDefault();
      const typed = name.value.trim().replace(/\s+/g, " ").normalize();
      if (!typed) return;
      let known = [...this.buttons.keys()].find(each => each.normalize().toLowerCase() === typed.toLowerCase());
      if (!known) {
        try { known = await this.addClass(typed) ?? typed; } catch (error) { note.textContent = error.message; return; }
        if (!this.buttons.has(known)) this.added = [...this.added, known];
        this.buildClasses();
      }
      dialog.close();
      this.render();
      if (item === this.item) this.answer("labelled", known);
    };
    name.focus();
  }

  overview() {
    const answered = this.items.filter(item => item.status !== "waiting"), kinds = new Map([["All answers", answered]]);
    for (const item of answered) {
      const kind = item.status === "labelled" ? `“${item.label}”` : Labeller.describe(item);
      if (!kinds.has(kind)) kinds.set(kind, []);
      kinds.get(kind).push(item);
    }
    const gallery = element("div", { className: "gallery" }), lists = [...kinds.values()];
    const filter = element("select", { "aria-label": "Show" }, [...kinds].map(([kind, items]) => element("option", {}, `${kind} (${items.length})`)));
    const dialog = openDialog("wide", "Overview", filter, element("p", { className: "note" }, answered.length ? "Choose an image to change its answer." : "There are no answers yet."), gallery);
    filter.onchange = () => gallery.replaceChildren(...lists[filter.selectedIndex].map(item =>
      element("button", { onclick: () => { dialog.close(); this.show(this.items.indexOf(item)); } },
        element("img", { loading: "lazy", src: item.thumbnail ?? item.picture, alt: "" }), Labeller.describe(item))));
    filter.onchange();
  }

  onKey(event) {
    if (document.querySelector("dialog[open]") || event.altKey || event.isComposing) return;
    const typing = event.target === this.search && this.search.value, onControl = event.target.matches("button, a, summary");
    if (event.repeat && !typing) return event.key === "Tab" || event.preventDefault();
    if (typing) {
      // Enter takes the class that was typed in full, or the only one left. It never guesses.
      const typed = this.search.value.trim().toLowerCase(), left = [...this.buttons.keys()].filter(name => name.toLowerCase().includes(typed));
      const exact = left.filter(name => name.toLowerCase() === typed), found = exact.length ? exact : left;
      if (event.key === "Enter" && found.length === 1) this.choose(found[0]);
      return;
    }
    if (event.target !== this.search && event.target.matches("input, select")) return;
    const name = [...this.keys].find(([, key]) => key === event.key.toLowerCase())?.[0];
    const action = event.ctrlKey || event.metaKey ? event.key === "z" && (() => this.undo()) : name !== undefined ? () => this.choose(name) : {
      ArrowLeft: () => this.show(Math.max(this.at - 1, 0)),
      ArrowRight: () => this.item?.status === "waiting" ? this.answer("skipped") : this.show(Math.min(this.at + 1, this.items.length)),
      Backspace: () => this.search.hidden && this.undo(),  // While typing, it is pressed once too often.
      Delete: () => { if (this.seen && this.item.status !== "waiting") { this.change("waiting", null); this.chosen.clear(); this.render(); } },
      "-": () => this.answerNone(),
      "+": !this.multiLabel && (() => this.askForClass()),
      Enter: this.multiLabel && !onControl && (() => this.answerChosen()),
      " ": !onControl && (() => this.zoom()),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
