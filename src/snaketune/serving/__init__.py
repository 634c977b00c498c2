"""The servers of `snaketune serve`: our own, over the client that evals use, and other projects' in `external`."""
