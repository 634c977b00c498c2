"""Reads conversations, in any provider's spelling, as the messages that chat templates expect."""
