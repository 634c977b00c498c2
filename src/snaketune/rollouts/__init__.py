"""Plays episodes: environments, their worker processes, and the player."""
