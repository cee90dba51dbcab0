"""Database storage for durable sessions and cached summaries."""
