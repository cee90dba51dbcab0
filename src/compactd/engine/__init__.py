"""The compaction logic, implemented as generator-based flows that perform no I/O."""
