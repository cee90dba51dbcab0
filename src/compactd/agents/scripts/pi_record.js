import { execFile } from "node:child_process";
import { compact } from "@earendil-works/pi-coding-agent";

const HOOK_TIMEOUT_MS = 120_000;

// Run `task` on `entries` of the session's active branch, and return the hook's response.
function runHook(task, ctx, entries, input, signal) {
  const linkedEntries = entries.map((entry, index) => ({ ...entry, parentId: entries[index - 1]?.id ?? null }));
  return new Promise((resolve, reject) => {
    const options = { signal, timeout: HOOK_TIMEOUT_MS };
    const child = execFile(HOOK[0], HOOK.slice(1), options, (error, stdout, stderr) =>
      error ? reject(new Error(stderr.trim() || error.message)) : resolve(JSON.parse(stdout)),
    );
    // Ignore a broken pipe: the callback above reports the hook's error.
    child.stdin.on("error", () => {});
    child.stdin.end(JSON.stringify({ task, input, entries: [ctx.sessionManager.getHeader(), ...linkedEntries] }));
  });
}

// Handle `session_before_compact` by returning the record of the entries before pi's cut.
async function compactWithRecord({ preparation, branchEntries, customInstructions, signal }, ctx) {
  const { firstKeptEntryId, tokensBefore } = preparation;
  const cut = branchEntries.findIndex((entry) => entry.id === firstKeptEntryId);
  const summarized = branchEntries.filter((entry, index) => index < cut || entry.type === "context_edit");
  try {
    const { summary } = await runHook("record", ctx, summarized, undefined, signal);
    if (!customInstructions?.trim()) return { compaction: { summary, firstKeptEntryId, tokensBefore } };
    // Custom instructions require an LLM summary, so pi generates one and the record is appended.
    const streamReply = (...args) => ctx.modelRegistry.streamSimple(...args);
    const builtin = await compact(
      preparation, ctx.model, undefined, undefined, customInstructions, signal, undefined, streamReply,
    );
    return { compaction: { ...builtin, summary: `${builtin.summary}\n\n${summary}` } };
  } catch (error) {
    if (signal.aborted) return;
    ctx.ui.notify(`compactd failed, falling back to built-in compaction: ${error.message}`, "warning");
  }
}
