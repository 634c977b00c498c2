"""Small datasets that the project makes, for the demo. They are templated, and show the pipeline only."""
