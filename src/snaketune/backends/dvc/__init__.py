"""dvc.yaml, and the hand-over of results to DVC's cache."""
