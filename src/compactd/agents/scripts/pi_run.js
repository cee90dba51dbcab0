// The extension of `compactd run pi`.
export default function (pi) {
  if (PROVIDER) pi.registerProvider("compactd", PROVIDER);
  // Whether the latest request was routed through the gateway. If not, built-in compaction must run.
  let isRedirected = true;
  pi.on("before_provider_request", (_event, ctx) => {
    isRedirected = ctx.model?.provider === "compactd";
  });
  if (!PROVIDER) redirectModelRequests(() => (isRedirected = true));
  pi.on("session_before_compact", (event, ctx) =>
    isRedirected && event.reason === "threshold" ? { cancel: true } : compactWithRecord(event, ctx),
  );
}
