"""Pure functions over a conversation: validation, cuts, edits, token estimates and signatures."""
