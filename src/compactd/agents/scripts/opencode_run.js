// The plugin of `compactd run opencode`.
export const Compactd = async () => {
  let compaction = {};
  let userSettings = {};
  const disableCompaction = () => Object.assign(compaction, { auto: false, prune: false });
  redirectModelRequests(disableCompaction);
  return {
    config: async (config) => {
      compaction = config.compaction ??= {};
      userSettings = { auto: compaction.auto, prune: compaction.prune };
      disableCompaction();
    },
    // Restore built-in compaction before each request, in case the request bypasses the gateway.
    "chat.params": async () => void Object.assign(compaction, userSettings),
  };
};
