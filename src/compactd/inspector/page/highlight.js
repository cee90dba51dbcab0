// Phrase highlighting and rendering of long text.
import { createElement } from "./dom.js";

const CHUNK_CHARS = 20_000;
const MAX_PHRASE_CHARS = 1000;
const MAX_PHRASES = 500;

const buildPhrasePattern = (phrase) =>
  phrase
    .slice(0, MAX_PHRASE_CHARS)
    .replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")
    .replace(/\s+/g, "\\s+");

/**
 * Return the nodes for `text` with phrases in `mark` elements, ignoring whitespace differences.
 * `phrasesByClass` maps a CSS class to its phrases. Only the `hit` class ignores case and word boundaries.
 */
export function highlightPhrases(text, phrasesByClass = {}) {
  const applyPatterns = (segment, [first, ...remainingPatterns]) =>
    first
      ? segment
          .split(first.pattern)
          .flatMap((part, index) =>
            index % 2
              ? createElement(`mark.${first.kind}`, applyPatterns(part, remainingPatterns))
              : applyPatterns(part, remainingPatterns),
          )
      : [segment];
  const patterns = Object.entries(phrasesByClass).flatMap(([kind, phrases = []]) => {
    const longestFirst = phrases.filter(Boolean).toSorted((a, b) => b.length - a.length);
    const alternation = longestFirst.slice(0, MAX_PHRASES).map(buildPhrasePattern).join("|");
    const pattern =
      kind === "hit" ? new RegExp(`(${alternation})`, "iu") : new RegExp(`(?<!\\w)(${alternation})(?!\\w)`);
    return alternation ? { kind, pattern } : [];
  });
  return applyPatterns(text, patterns);
}

/** Render highlighted `text` in chunks, so that the browser lays out only the visible ones. */
export function renderLongText(selector, text, phrasesByClass) {
  const chunks = [createElement(".text-chunk")];
  let availableChars = CHUNK_CHARS;
  for (let segment of highlightPhrases(text, phrasesByClass)) {
    while (typeof segment === "string" && segment.length > availableChars) {
      const start = Math.max(availableChars, 0);
      const remainder = segment.slice(start, start + CHUNK_CHARS);
      // A chunk ends at a line break, unless the line exceeds `CHUNK_CHARS`.
      const end =
        remainder.indexOf("\n") + 1 ||
        (remainder.length === CHUNK_CHARS && remainder.search(/[^\udc00-\udfff]/) + 1);
      if (!end) break;
      chunks.at(-1).append(segment.slice(0, start + end));
      chunks.push(createElement(".text-chunk"));
      segment = segment.slice(start + end);
      availableChars = CHUNK_CHARS;
    }
    chunks.at(-1).append(segment);
    availableChars -= segment.length ?? 0;
  }
  return createElement(selector, chunks);
}

/** Scroll to `mark` and make it the current mark of `element`. */
export function scrollToMark(element, mark) {
  element.querySelector(".current")?.classList.remove("current");
  mark?.classList.add("current");
  mark?.scrollIntoView({ block: "center" });
}

export const countHits = (text, phrase) => (highlightPhrases(text, { hit: [phrase] }).length - 1) / 2;
export const getHitElement = (element, hitIndex) => element.querySelectorAll("mark.hit")[hitIndex];
