// UI state. It is persisted in the URL fragment across reloads, and never contains conversation text.

export const BUDGET_OPTIONS = [
  256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768,
];
export const KEEP_TURNS_OPTIONS = [0, 1, 2, 3, 4, 5, 6, 8, 10];

/** Per-file state, reset when another file is displayed. -1 means no selection. */
export const FILE_STATE_DEFAULTS = { message: -1, line: -1, summarized: 0 };
const DEFAULTS = {
  view: "",
  current: -1,
  ...FILE_STATE_DEFAULTS,
  budget: 4096,
  keep: 2,
  losses: 0,
  theme: "",
};
const ALLOWED_VALUES = {
  view: ["timeline", "json", "compact", "compare"],
  current: [0, 1],
  budget: BUDGET_OPTIONS,
  keep: KEEP_TURNS_OPTIONS,
  theme: ["light", "dark"],
};

export const state = { files: [], ...DEFAULTS };
let isKeyRepeating = false;

/** Apply `changes` to the state and write it to the URL fragment. */
export function updateState(changes) {
  Object.assign(state, changes);
  const changedNames = Object.keys(DEFAULTS).filter((name) => state[name] !== DEFAULTS[name]);
  const parts = [
    state.files.map(({ id }) => id).join(","),
    ...changedNames.map((name) => `${name}=${state[name]}`),
  ];
  if (!isKeyRepeating) history.replaceState(null, "", `#${parts.join("&")}`);
}

/** Return the file IDs and options in the URL fragment. Invalid options get their default values. */
export function parseUrlState() {
  const params = new URLSearchParams(location.hash.slice(1));
  const options = Object.entries(DEFAULTS).map(([name, defaultValue]) => {
    const text = params.get(name);
    const value = /^\d{1,9}$/.test(text) ? Number(text) : text;
    return [
      name,
      (ALLOWED_VALUES[name]?.includes(value) ?? typeof value === "number") ? value : defaultValue,
    ];
  });
  const ids = location.hash.split("&")[0].match(/[\w-]+/g) ?? [];
  return { ids: ids.slice(0, 2), options: Object.fromEntries(options) };
}

// Browsers rate-limit `history.replaceState`, so defer the URL update until a repeating key is released.
addEventListener("keydown", ({ repeat }) => (isKeyRepeating = repeat), { capture: true });
for (const type of ["keyup", "blur"]) {
  addEventListener(type, () => {
    if (!isKeyRepeating) return;
    isKeyRepeating = false;
    updateState();
  });
}
