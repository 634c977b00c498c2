"""The graph of stages, their keys, the one judge of which are stale, and the runner that stores their results."""
