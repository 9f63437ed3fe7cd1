// Lines of code. Only those in sight are in the document, so any length scrolls smoothly.

const [ROW_HEIGHT, MOST_WORDS] = [18, 400];
const wordsOf = (text) => text.split(/([\w.\-]+)/); // the odd parts are words
const isChange = (row) => row.kind === "added" || row.kind === "removed";
const isUsed = (word, parts) => parts.some((part, n) => part === word && !parts[n + 1].startsWith("("));

/**
 * Each row is {text, kind, other}; words that the text `other` lacks are stressed.
 * `clicked(word)` hears of clicks on words.
 */
function listing(clicked) {
  const sheet = h(".sheet");
  const element = h(".listing", { tabindex: 0, onscroll: draw, onclick }, sheet);
  let [rows, lit, wanted, inSight] = [[], null, null, false];

  function onclick({ target }) {
    if (target.matches(".sheet span") && getSelection().isCollapsed) clicked(target.textContent);
  }

  function spans({ text, other }) {
    const [parts, known] = [wordsOf(text), other && new Set(wordsOf(other))];
    const defines = parts.findIndex((part) => part === " = ") - 1;
    const opcode = defines > 0 && parts.findIndex((part, n) => n > defines + 1 && part.startsWith("(")) - 1;
    return parts.map((part, n) => {
      if (n % 2 === 0 || (n > 2 * MOST_WORDS && part !== lit)) return part;
      const role = n === defines ? "defined" : n === opcode ? "opcode" : "";
      return h(
        `span.${role}.${part === lit && n !== opcode ? "lit" : ""}.${known && !known.has(part) ? "differs" : ""}`,
        part,
      );
    });
  }

  function draw() {
    if (!inSight) return;
    if (wanted !== null) element.scrollTop = wanted * ROW_HEIGHT - element.clientHeight / 3;
    wanted = null;
    const first = Math.max(0, Math.floor(element.scrollTop / ROW_HEIGHT) - 10);
    const shown = rows.slice(first, first + Math.ceil(element.clientHeight / ROW_HEIGHT) + 20);
    sheet.style.paddingTop = `${first * ROW_HEIGHT}px`;
    refill(
      sheet,
      shown.map((row) => h(`.row.${row.kind ?? ""}`, row.kind === "gap" ? row.text : spans(row))),
    );
    sheet.normalize();
  }

  new ResizeObserver(draw).observe(element);
  new IntersectionObserver((seen) => ((inSight = seen.at(-1).isIntersecting), draw())).observe(element);
  return Object.assign(element, {
    show(given, row = 0) {
      [rows, wanted] = [given, row];
      sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
      sheet.style.width = `${largest(rows, ({ text }) => text.length) + 4}ch`;
      draw();
    },
    /** Light a word wherever it stands. With `seek`, go to where it is changed, defined or first used. Says if it is there. */
    light(word, seek) {
      const uses = (row) => row.kind !== "gap" && row.text.includes(word) && isUsed(word, wordsOf(row.text));
      const defines = (row) => row.text.includes(` ${word} = `);
      const tests = word ? [(row) => isChange(row) && defines(row), defines, uses] : [];
      const found = tests.reduce((row, test) => (row < 0 ? rows.findIndex(test) : row), -1);
      lit = word;
      if (seek && found >= 0) wanted = found;
      draw();
      return found >= 0;
    },
    /** In place of any row that it was yet to go to. */
    scrollBack(left, top) {
      wanted = null;
      element.scrollTo(left, top);
    },
  });
}

const plainRows = (text) => text.split("\n").map((line) => ({ text: line }));
