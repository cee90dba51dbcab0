"""Integration of agent CLIs with compactd, through a private gateway or the agent's hooks."""
