// Reading and zooming a chart by mouse, touch and keyboard.

const DRAG_PIXELS = 8;

// Hover or tap to read a step. Drag to zoom in, pinch to zoom and move, and double-click to see all.
function listenToPointers(chart) {
  const { area, plot, selection } = chart;
  const position = (event) => clamp(event.clientX - plot.over.getBoundingClientRect().left, 0, plot.over.clientWidth);
  const stepAt = (x) => plot.posToVal(x, "x");
  const pressed = new Map(); // for each finger or button: the position and step where it began, and where it is now
  let pinching = false;

  function pointNear(x) {
    const steps = chart.stepsInView(), wanted = stepAt(x);
    const nearer = (a, b) => (Math.abs(b - wanted) < Math.abs(a - wanted) ? b : a);
    pointAt(steps.length ? steps.reduce(nearer) : Math.round(wanted));
  }

  // Zoom and pan so that each finger stays on the step that it first touched.
  function pinch([a, b]) {
    const stepsAPixel = (b.step - a.step) / (b.now - a.now);
    if (!(stepsAPixel > 0 && stepsAPixel < Infinity)) return;
    const from = a.step - a.now * stepsAPixel;
    previewSteps(from, from + plot.over.clientWidth * stepsAPixel);
  }

  function select(left, width) {
    Object.assign(selection.style, { left: `${left}px`, width: `${width}px` });
  }

  function release(event) {
    pressed.delete(event.pointerId);
    select(0, 0);
    view.commit();
  }

  area.onpointerdown = (event) => {
    if (event.button) return;
    const x = position(event);
    area.setPointerCapture(event.pointerId);
    pressed.set(event.pointerId, { began: x, step: stepAt(x), now: x });
    pinching = pressed.size > 1;
    select(0, 0);
    pointNear(x);
  };
  area.onpointermove = (event) => {
    const x = position(event), press = pressed.get(event.pointerId);
    if (press) press.now = x;
    if (pressed.size > 1) return pinch([...pressed.values()]);
    if (press && !pinching) select(Math.min(press.began, x), Math.abs(x - press.began));
    pointNear(x);
  };
  area.onpointerup = (event) => {
    const press = pressed.get(event.pointerId);
    if (press && !pinching && Math.abs(press.now - press.began) >= DRAG_PIXELS) {
      previewSteps(...[press.step, stepAt(press.now)].sort((a, b) => a - b));
      pointAt(null);
    }
    release(event);
  };
  area.onpointercancel = (event) => { // the browser took the touch over, to scroll the page
    release(event);
    pointAt(null);
  };
  area.onpointerleave = (event) => { if (event.pointerType === "mouse") pointAt(null); };
  area.ondblclick = showAllSteps;
}

function listenToKeys(chart) {
  const { area, steps, legend } = chart;

  // If the highlighted step leaves the view, the view moves with it.
  function moveTo(step) {
    if (step === undefined) return;
    const [from, to] = shownSteps(), shift = step - clamp(step, from, to);
    if (shift) previewSteps(from + shift, to + shift);
    pointAt(step);
  }

  const move = (places) => () => {
    if (pointedStep === null) return moveTo(chart.stepsInView().at(-1));
    const ahead = steps.filter((step) => (step - pointedStep) * places > 0);
    moveTo(places > 0 ? ahead.slice(0, places).at(-1) : ahead.slice(places)[0]);
  };
  const zoom = (factor) => () => previewZoom(factor, pointedStep);
  const actions = {
    ArrowLeft: move(-1),
    ArrowRight: move(1),
    PageUp: move(-10),
    PageDown: move(10),
    Home: () => moveTo(steps[0]),
    End: () => moveTo(steps.at(-1)),
    "+": zoom(0.5),
    "=": zoom(0.5),
    "-": zoom(2),
    0: showAllSteps,
    Escape: showAllSteps,
  };
  area.onkeydown = (event) => {
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  };
  area.onkeyup = () => view.commit();

  const announce = (how) => { legend.heading.ariaLive = legend.list.ariaLive = how; };
  area.onfocus = () => announce("polite");
  area.onblur = () => {
    announce("off");
    if (![...charts].some((each) => each.area.matches(":active"))) pointAt(null); // unless another was just pressed
  };
}
