"""Commits a workspace that git and DVC track."""


def commit(workspace):
    workspace.run("sh", "-c", "git add -A && git commit -qm results")
