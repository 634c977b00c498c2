"""A dataset's `output`: the labels or the JSON schema that its replies keep to."""
