// A chart's legend: a row for each series, so that changing values do not move the page.

class Legend {
  // With `canHide`, each row is a button that hides its series.
  constructor(title, series, canHide) {
    this.names = series.map(({ label }) => `${title}: ${label}`);
    this.heading = element("span", "when");
    this.values = series.map(() => element("span", "value"));
    this.rows = series.map(({ label, color, style }, index) => {
      const mark = element("span", style.dash?.length ? "mark dashed" : "mark");
      mark.style.color = color;
      const row = element(canHide ? "button" : "div", "row", mark, element("span", "label", label), this.values[index]);
      if (canHide) row.onclick = () => view.toggle("hide", this.names[index]);
      return row;
    });
    this.list = element("div", "legend", ...this.rows);
  }

  // Each text is a pair: the value, and a remark on it.
  show(heading, texts) {
    this.heading.textContent = heading;
    texts.forEach(([value, remark], index) =>
      this.values[index].replaceChildren(element("b", "", value), remark ? ` ${remark}` : ""));
  }

  // Returns for each series whether the reader has hidden it.
  markHidden() {
    return this.rows.map((row, index) => {
      const hidden = view.all("hide").includes(this.names[index]);
      if (row.onclick) row.ariaPressed = !hidden;
      return hidden;
    });
  }
}
