"""The OpenAI Responses API, and its translation to and from Messages."""
