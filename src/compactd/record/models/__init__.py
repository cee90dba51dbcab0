"""The output types of the stages: `ConversationFacts`, `Candidates` and `Selection`."""
