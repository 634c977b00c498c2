"""A dataset's `output`: what its replies may be."""

import json
import warnings
from collections import Counter
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, field_validator, model_validator

from snaketune.config.section import Free, Section, reject
from snaketune.config.spelling import as_text
from snaketune.errors import nearest

AUTO = "auto"
"""In place of the labels or the schema: they are read off the training rows."""
MAX_LABELS = 1000
WORDS = {"labels": {"labels": AUTO}, "json": {"schema": AUTO}}

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "schema"')  # it hides a deprecated method of pydantic's

    class Output(Section):
        labels: Any = None
        """The list of labels, of at most 1,000; or `auto`, for those of the training rows."""
        several: bool = False
        """A reply has any number of the labels, as a JSON list."""
        schema: Free = None
        """A JSON Schema, as a file or written out; or `auto`, for one that is read off the training rows."""

        @model_validator(mode="before")
        @classmethod
        def _several_of_the_rows_labels(cls, values: Any) -> Any:
            says_neither = isinstance(values, dict) and values.get("labels") is None and values.get("schema") is None
            return values | {"labels": AUTO} if says_neither and "several" in values else values

        @field_validator("labels")
        @classmethod
        def _distinct_texts(cls, labels: Any) -> Any:
            if labels == AUTO:
                return labels
            if not isinstance(labels, list) or not labels:
                raise ValueError("should be a list, as in [billing, delivery], or `auto` for those of the rows.")
            if len(labels := as_text(labels)) > MAX_LABELS:
                raise ValueError(f"{MAX_LABELS:,} is the most, and these are {len(labels):,}. Merge some.")
            fix = "should be text, with no space at either end. If this word is the label, put quotes round it."
            odd = [n for n, each in enumerate(labels) if not isinstance(each, str) or not each or each != each.strip()]
            reject([((index,), fix) for index in odd])
            if twice := [label for label, times in Counter(labels).items() if times > 1]:
                raise ValueError(f"'{twice[0]}' is listed twice. Remove one.")
            return labels

        @field_validator("schema")
        @classmethod
        def _file_or_mapping(cls, schema: Any) -> Any:
            if not schema or not isinstance(schema, str | dict):
                raise ValueError("should be a JSON file, a schema written as `key: value`, or `auto`.")
            return json.loads(json.dumps(schema, default=str))  # YAML has dates, and keys that are not text

        @model_validator(mode="after")
        def _labels_or_schema(self) -> Self:
            if (self.labels is None) == (self.schema is None):
                raise ValueError("needs either `labels` or `schema`. Give one of the two.")
            if self.several and self.schema:
                reject([(("several",), "is for `labels`. Remove it, and give the schema `type: array`.")])
            if isinstance(self.labels, list) and len(self.labels) < 2 and not self.several:
                reject([(("labels",), "one label leaves nothing to choose. List two or more.")])
            return self

        @property
        def file(self) -> str | None:
            """The file that holds the schema, if one does."""
            return self.schema if isinstance(self.schema, str) and self.schema != AUTO else None


def _written_out(output: Any) -> Any:
    if isinstance(output, list):
        return {"labels": output}
    if not isinstance(output, str):
        return output
    if output not in WORDS:
        hint = (
            f"For a schema's file, write {{schema: {output}}}." if output.endswith(".json") else nearest(output, WORDS)
        )
        raise ValueError(f"'{output}' is not a choice. {hint}")
    return WORDS[output]


OutputSetting = Annotated[Output | None, BeforeValidator(_written_out)]
