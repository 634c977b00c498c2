"""dvc.yaml, and the commit of results to DVC."""
