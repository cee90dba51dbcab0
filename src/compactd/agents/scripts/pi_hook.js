// The extension of `compactd install pi`.
export default function (pi) {
  // `compactd run pi` loads a separate extension.
  if (process.argv.includes(process.env.COMPACTD_RUN_EXTENSION)) return;
  pi.on("session_before_compact", compactWithRecord);
  pi.registerTool({
    name: TOOL.name,
    label: "Recall",
    description: TOOL.description,
    parameters: TOOL.input_schema,
    async execute(_id, input, signal, _onUpdate, ctx) {
      const { text } = await runHook("recall", ctx, ctx.sessionManager.getBranch(), input, signal);
      return { content: [{ type: "text", text }], details: {} };
    },
  });
}
