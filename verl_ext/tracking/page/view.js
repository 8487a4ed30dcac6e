// The view holds everything that the reader has chosen. It is kept in the URL after "#", so it survives Back and a
// reload, and can be shared. Controls only write to the view, and the whole page is drawn only from it.

const view = {
  choices: new URLSearchParams(location.hash.slice(1)),
  watchers: [],

  get: (key) => view.choices.get(key) ?? "",
  all: (key) => view.choices.getAll(key),

  // Calls `draw` now, and whenever one of the keys has changed.
  watch(keys, draw) {
    let drawn;
    const watcher = () => {
      const now = JSON.stringify(keys.map(view.all));
      if (now !== drawn) draw();
      drawn = now;
    };
    view.watchers.push(watcher);
    watcher();
  },

  // Changes the page but not yet the URL, while a gesture lasts. A value is a text, or a list of texts.
  preview(changes) {
    for (const [key, values] of Object.entries(changes)) {
      view.choices.delete(key);
      for (const value of [values].flat()) if (value !== "") view.choices.append(key, value);
    }
    view.watchers.forEach((watcher) => watcher());
  },

  // A word typed into the box `typedIn` makes one entry in the history, not one for each letter.
  commit(typedIn = null) {
    if (String(view.choices) === String(new URLSearchParams(location.hash.slice(1)))) return;
    const goesOn = typedIn && history.state?.typedIn === typedIn;
    history[goesOn ? "replaceState" : "pushState"]({ typedIn }, "", `#${view.choices}`);
  },

  set(changes, typedIn) {
    view.preview(changes);
    view.commit(typedIn);
  },

  toggle(key, value) {
    const others = view.all(key).filter((each) => each !== value);
    view.set({ [key]: view.all(key).includes(value) ? others : [...others, value] });
  },

  // Makes a menu or search box set the key named by its id, plus `also`. The key "at" is the section that a link opens.
  bind(id, also = {}) {
    const control = byId(id), at = control.closest("section").id, typed = control.type === "search";
    control.oninput = () => view.set({ ...also, [id]: control.value, at }, typed ? id : null);
    if (typed) view.watch([id], () => { if (control.value !== view.get(id)) control.value = view.get(id); });
  },
};

addEventListener("popstate", () => {
  view.choices = new URLSearchParams(location.hash.slice(1));
  view.preview({});
});
