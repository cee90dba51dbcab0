// Route the agent's model requests through the gateway, with the original endpoint in a header.
// Provider selection and authentication precede `fetch`, so the agent's settings still apply.
function redirectModelRequests(onRedirect) {
  const originalFetch = globalThis.fetch;
  globalThis.fetch = Object.assign((input, init) => {
    const url = input instanceof Request ? input.url : String(input);
    const match = /^([^?]+)\/(v1\/messages|chat\/completions|responses)(\?beta=true)?$/.exec(url);
    if (!match || url.startsWith(`${GATEWAY}/`) || !isModelRequest(init)) return originalFetch(input, init);
    const headers = new Headers(init.headers);
    headers.set("compactd-token", TOKEN);
    headers.set("compactd-upstream", match[1]);
    onRedirect();
    return originalFetch(`${GATEWAY}/v1/${match[2].replace("v1/", "")}`, { ...init, headers });
  }, originalFetch);
}

function isModelRequest(init) {
  // An AWS signature covers the body, which the gateway changes.
  if (new Headers(init?.headers).get("authorization")?.startsWith("AWS4")) return false;
  try {
    const body = JSON.parse(init.body);
    return typeof body.model === "string" && Array.isArray(body.messages ?? body.input);
  } catch {
    return false;
  }
}
