// Helpers that make elements and format numbers. Text from a file is never parsed as HTML.

/** Control and direction characters are spelled out, so that a name cannot disguise itself. */
export function printable(text) {
  return String(text).replace(
    /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu,
    (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`,
  );
}

/** `kind` is a tag and its classes, as in "div.note.warning". Children that are null are left out. */
export function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  for (const child of children) {
    if (child != null) made.append(child instanceof Node ? child : printable(child));
  }
  return made;
}

export function button(kind, label, action) {
  return Object.assign(element(`button.${kind}`, label), { type: "button", onclick: action });
}

export function sizeText(bytes) {
  for (const [unit, size] of [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]]) {
    if (bytes >= size) return `${(bytes / size).toFixed(2)} ${unit}`;
  }
  return `${bytes} B`;
}

export function percent(share, digits = 2) {
  return share == null ? "" : `${(100 * share).toFixed(digits)}%`;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
