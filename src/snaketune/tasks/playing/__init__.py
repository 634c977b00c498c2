"""The environment's side of an episode with turns: its forms, its calls, and the processes that it runs in."""
