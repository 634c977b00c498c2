"""The graph of stages, and the one judge of which of them are stale."""
