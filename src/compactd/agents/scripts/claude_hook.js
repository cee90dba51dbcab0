// The plugin of `compactd install claude`.

// The latest turn is retained verbatim if it has at most this many characters.
const MAX_RETAINED_CHARS = 40_000;
const HOOK_TIMEOUT_MS = 120_000;

async function runHook($, request) {
  const { transcriptPath } = await $.session.info();
  const stdin = JSON.stringify({ ...request, log: transcriptPath });
  const { exitCode, stdout, stderr } = await $.process.run(HOOK, { stdin, timeoutMs: HOOK_TIMEOUT_MS });
  if (exitCode !== 0) throw new Error(stderr.trim());
  if (stderr.trim()) $.ui.log(`compactd: ${stderr.trim()}`);
  return JSON.parse(stdout);
}

// Return the messages to retain. Each block of a reply is a message, and tool results may be interleaved.
function getLatestTurn(messages) {
  let cut = messages.findLastIndex((message) => message.role === "assistant");
  const getCallIds = (list) => list.flatMap((message) => message.toolUses.map((call) => call.tool_use_id));
  const getResults = (list) => list.flatMap((message) => message.toolResults ?? []);
  const hasMatchingCalls = (list) =>
    getResults(list).every((result) => getCallIds(list).includes(result.tool_use_id));
  while (cut > 0 && (messages[cut - 1].role === "assistant" || !hasMatchingCalls(messages.slice(cut)))) cut -= 1;
  const retained = cut > 0 ? messages.slice(cut) : [];
  const inputs = retained.flatMap((message) => message.toolUses.map((call) => JSON.stringify(call.input)));
  const texts = [...retained, ...getResults(retained)].map((item) => item.text);
  return [...inputs, ...texts].join("").length <= MAX_RETAINED_CHARS ? retained : [];
}

// Return a user message with the record of all but the last `retainedCount` messages.
async function buildRecordMessage($, messages, retainedCount) {
  // A message's `handle` is its log entry ID. If that changes, the hook fails to find the entry.
  const [through, until] = messages.slice(-retainedCount - 1).map((message) => message.handle);
  const { framed } = await runHook($, { task: "record", through, until });
  return { role: "user", text: framed, toolUses: [] };
}

export function register(on) {
  on("session.compact", async ($, event, next) => {
    // A subagent's messages are not in the session's log.
    if (event.agentId) return next(event);
    if (event.trigger === "precompute") return { skip: "compactd does not precompute summaries." };
    // Custom instructions require an LLM summary, so Claude Code generates one and the record is added.
    const builtin = event.instructions?.trim() ? await next(event) : undefined;
    if (builtin && !builtin.messages) return builtin;
    const handles = new Set(event.messages.map((message) => message.handle));
    const retained =
      builtin?.messages.filter((message) => handles.has(message.handle)) ?? getLatestTurn(event.messages);
    try {
      const record = await buildRecordMessage($, event.messages, retained.length);
      return { ...builtin, messages: [record, ...(builtin?.messages ?? retained)] };
    } catch (error) {
      $.ui.log(`compactd failed, falling back to built-in compaction: ${error.message}`);
      return builtin ?? next(event);
    }
  });

  on("session.start", async ($, event, next) => {
    const { name, description, input_schema: inputSchema } = TOOL;
    await $.tool.register({ name, description, inputSchema, isDeferred: false, isReadOnly: true });
    return next(event);
  });

  on("tool.call", { tool: "mcp__compactd__recall_conversation" }, async ($, { query, message }) => {
    const { text } = await runHook($, { task: "recall", input: { query, message } });
    return { result: text };
  });
}
