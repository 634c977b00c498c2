"""`openenv_server.py KIND PORT SESSIONS`: a real OpenEnv server. It runs in an environment that has `openenv`."""

import random
import sys
from typing import Literal

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Move(Action):
    """Moves the counter."""

    way: Literal["up", "down"]
    by: int


class Seen(Observation):
    text: str


class Counting(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, start=0, **_):
        self.count, self.goal = start, seed % 3 + 2
        return Seen(text=f"Count to {self.goal}.")

    def step(self, action, timeout_s=None, **_):
        if getattr(action, "message", "") == "break":
            raise RuntimeError("it broke")
        self.count += getattr(action, "by", 1)
        over = self.count >= self.goal
        return Seen(
            text=f"at {self.count}", done=over, reward=self.goal if over else len(getattr(action, "message", "")) / 100
        )


class Secretive(Counting):
    """As TextArena's games do, it takes a seed and draws its secret without it."""

    def reset(self, seed=None, episode_id=None, **_):
        self.count, self.goal, self.state = 0, 99, State(episode_id=str(seed), secret=random.random())
        return Seen(text="Guess.")


class Quiz(Counting):
    """As Reasoning Gym does, it uses the seed only beside the name of a dataset."""

    def reset(self, seed=None, episode_id=None, dataset_name=None, **_):
        self.count, self.goal = 0, 1
        return Seen(text=f"Question {seed if dataset_name else 42}.")


class Tools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("tools")

        @server.tool
        def double(number: int) -> int:
            """Doubles it."""
            return 2 * number

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **_):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **_):
        return Observation()


if __name__ == "__main__":
    kinds = {
        "text": (Counting, Say, Seen),
        "secretive": (Secretive, Say, Seen),
        "quiz": (Quiz, Say, Seen),
        "typed": (Counting, Move, Seen),
        "mcp": (Tools, CallToolAction, CallToolObservation),
    }
    app = create_fastapi_app(*kinds[sys.argv[1]], max_concurrent_envs=int(sys.argv[3]))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
