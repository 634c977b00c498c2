"""Tool calls and tool schemas."""
