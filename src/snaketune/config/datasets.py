"""The `datasets:` section."""

import codecs
import os
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from snaketune.config import foreign
from snaketune.config.formats import FormatName
from snaketune.config.generation import Generate
from snaketune.config.hub import HubRef, hub_dataset
from snaketune.config.output import OutputSetting
from snaketune.config.resources import Resources
from snaketune.config.section import Count, Free, Names, Number, Positive, Section, listed, reject
from snaketune.config.spelling import PADDED, plain
from snaketune.errors import nearest
from snaketune.system.user_code import user_function

COLUMNS = (
    *("messages", "prompt", "input", "context", "completion", "reasoning", "tool_calls"),
    *("system", "tools", "text", "chosen", "rejected", "label", "images"),
)
LIKE_A_PATH = re.compile(r"[^\n]*\.(txt|md|prompt)|[\w.~-]*(/[\w.-]+)+\.\w+", re.IGNORECASE | re.ASCII)
MAX_EPISODES = 10_000_000
DEFAULT_TEST_SHARE = 0.1


def _is_function(tool: Any) -> bool:
    return isinstance(tool, str) and user_function(tool) is not None


class Source(Section):
    train: Names = Field(min_length=1)
    """Files, globs, folders or `hf://datasets/...` names."""
    test: Names = []
    """Held-out rows, given in the same way."""
    validation: Names = []
    """Held-out rows by which training stops and models are chosen."""

    @field_validator("train", "test", "validation")
    @classmethod
    def _supported(cls, sources: list[str]) -> list[str]:
        for source in sources:
            if not source.strip() or ("://" in source and hub_dataset(source) is None):
                raise ValueError(f"'{source}' is neither a path nor hf://datasets/OWNER/NAME[@REV][/FILE].")
        return sources


class Split(Section):
    test: Number | None = Field(default=None, ge=0, le=1)
    """The share of rows to hold out: 0.1, unless the source has its own test rows. 0 trains on all, 1 on none."""
    group_by: str | None = None
    """A column. Rows with the same value stay in one split, and count as one unit in intervals."""
    seed: Count | None = None
    """Fixes this split, whatever the top-level `seed` is."""
    validation: Number | None = Field(default=None, ge=0, lt=1)
    """A further share, by which training stops and models are chosen. It moves no test row. Default: the source's."""
    by: Literal["input", "row"] = "input"
    """What decides a row's split. `row` hashes the reply too, for rows that are meant to share one prompt."""
    drop_leaks: bool | None = None
    """Training rows with a held-out row's input go, counted. `true`: also those with only its prompt. `false`: none."""

    @property
    def test_share(self) -> float:
        """The share of rows that is held out, unless the source has its own test rows."""
        return DEFAULT_TEST_SHARE if self.test is None else self.test

    @property
    def shares_inputs(self) -> bool:
        """Whether its splits are meant to have inputs in common."""
        return self.drop_leaks is False or (self.drop_leaks is None and self.by == "row")


class Episodes(Section):
    train: Positive = 256
    """Episodes to train on."""
    test: Count | None = None
    """Further episodes to hold out. Default: a quarter as many."""
    seed: Count | None = None
    """Episode i comes from `reset(seed + i)`. Default: the top-level `seed`."""
    validation: Count = 0
    """Episodes after the test ones, by which training stops and models are chosen."""

    @property
    def held_out(self) -> int:
        return self.train // 4 if self.test is None else self.test


class Dataset(Section):
    foreign_keys = foreign.DATASET_KEYS

    source: Source = Source.model_construct(train=[])
    """A file, glob, folder or `hf://datasets/OWNER/NAME[@REV][/FILE]`; a list of them; or `{train: ..., test: ...}`."""
    format: FormatName | None = None
    """For files whose ending does not say. With `text`, each file is one row of plain text."""
    encoding: str = "utf-8"
    """Of text files, such as `cp1252` or `utf-16`."""
    sheet: str | None = None
    """The sheet to read from a workbook that has several."""
    subset: str | None = None
    """The configuration to read from a Hub dataset that has several."""
    columns: dict[str, str] = {}
    """Which of your columns holds each part of a row, as in `{prompt: Question, completion: Answer}`."""
    output: OutputSetting = None
    """What a reply may be: `labels` or `json`, both read off the training rows, or the keys below."""
    ignore: Names = []
    """Columns and keys that are not read and do not matter, so that they are neither named nor refused."""
    where: dict[str, list[Any]] = {}
    """`{column: value}`, or a list of values. Keeps the source's rows that have them, and counts the rest."""
    system: str | None = Field(default=None, min_length=1)
    """A system message for rows that have none: its text, or a file that holds it."""
    tools: Free = None
    """Tool schemas for rows that have none: a JSON file, or a list. Or functions to run: `my_code.py:search`."""
    builder: str | None = None
    """Makes rows from the source's rows: a built-in name, or `my_code.py:function`."""
    environment: str | None = None
    """Makes rows from episodes: `medication`, `sql_agent`, `openenv` or `my_code.py:Class`. A `source` is optional."""
    generate: Generate | None = None
    """Makes rows from a model's replies, in place of `source`."""
    episodes: Episodes = Episodes()
    """How many episodes to draw from the environment."""
    options: dict[str, Free] = {}
    """Arguments of the builder or environment. One that names a file or folder makes its bytes an input."""
    split: Split = Split()
    """How rows are held out."""
    deduplicate: bool = True
    """Remove, and count, rows that repeat an earlier one."""
    skip_bad_rows: bool = False
    """Go on without rows that cannot be used, and list them in `skipped.jsonl`."""
    resources: Resources = Resources()
    """For preparing and tokenizing."""

    @model_validator(mode="before")
    @classmethod
    def _gpus_are_the_generators(cls, values: Any) -> Any:
        generate, asked = (values.get(key) if isinstance(values, dict) else None for key in ("generate", "resources"))
        if not (isinstance(generate, dict) and isinstance(asked, dict)) or generate.get("resources"):
            return values
        own = {key: asked[key] for key in asked if key in ("cpus", "mem_mb", "account")}
        return values | {"generate": generate | {"resources": asked}, "resources": own}

    @field_validator("source", mode="before")
    @classmethod
    def _train_only(cls, source: Any) -> Any:
        return source if isinstance(source, dict | Source) else {"train": source}

    @field_validator("episodes", mode="before")
    @classmethod
    def _count_alone(cls, episodes: Any) -> Any:
        return episodes if isinstance(episodes, dict | Episodes) else {"train": episodes}

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"'{name}' is not an encoding. Usual ones are utf-8, cp1252 and utf-16.") from None

    @field_validator("columns")
    @classmethod
    def _known_parts(cls, columns: dict[str, str]) -> dict[str, str]:
        reject([((part,), "not a part of a row. " + nearest(part, COLUMNS)) for part in columns if part not in COLUMNS])
        return columns

    @field_validator("where", mode="before")
    @classmethod
    def _plain_values(cls, where: Any) -> Any:
        if not isinstance(where, dict):
            raise ValueError("should give columns and their values, as in {reward: 1} or {language: [en, de]}.")
        values = {column: listed(wanted) for column, wanted in where.items()}
        odd = [key for key, each in values.items() if not each or any(isinstance(one, dict | list) for one in each)]
        reject([((column,), "should be a value, or a list of values to keep.") for column in odd])
        return plain(values, text=rf"{PADDED}|\d+\.\d+0")

    @field_validator("tools")
    @classmethod
    def _file_or_schemas(cls, tools: Any) -> Any:
        kinds = [all(map(is_kind, listed(tools))) for is_kind in (_is_function, lambda tool: isinstance(tool, dict))]
        if not tools or not (isinstance(tools, str) or any(kinds)):
            raise ValueError("should be one JSON file, a list of tool schemas, or a list of my_code.py:function.")
        return tools

    @property
    def functions(self) -> list[str]:
        """Its `tools`, if they are to be run."""
        return list(filter(_is_function, listed(self.tools)))

    @property
    def hub_refs(self) -> list[HubRef]:
        return [ref for _, sources in self.source for source in sources if (ref := hub_dataset(source, self.subset))]

    @property
    def lacks_validation(self) -> bool:
        """Whether it has no validation rows, as far as the config tells: a Hub dataset or folder may bring some."""
        if self.source.validation or self.split.validation or self.episodes.validation:
            return False
        return self.split.validation == 0 or all(Path(each).is_file() for each in self.source.train)

    @property
    def files(self) -> dict[str, str]:
        """The settings that name a file. A `system` spelt like a path must, or a typo would be trained."""
        found = {"tools": self.tools} if isinstance(self.tools, str) and not self.functions else {}
        if self.output and self.output.file:
            found["output"] = self.output.file
        if system := self.system:
            exists = os.path.isfile(os.path.expanduser(system))  # noqa: PTH111, PTH113 - Path raises on a long text
            if exists or (LIKE_A_PATH.fullmatch(system) and len(system.split()) <= 2):
                found["system"] = system
        return found

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.generate:
            others = self.changed(*self.model_fields_set - {"generate", "deduplicate", "skip_bad_rows", "resources"})
            reject([((key,), "does not go with `generate`. Set it on the dataset of `prompts`.") for key in others])
            return self
        if self.output and (self.environment or self.functions):
            cause = "an `environment`" if self.environment else "`tools` that are run"
            reject([(("output",), f"does not go with {cause}, since an episode's replies are its actions. Remove it.")])
        if self.environment and self.source.train:
            if self.split.by == "row":
                reject(
                    [(("split", "by"), "an episode's split follows its whole row of the `source` anyway. Remove it.")]
                )
            unused = [*self.changed("columns", "builder", "tools"), *self.model_fields_set & {"episodes"}]
            fix = "each row of the `source` goes to the environment's `reset`. Remove it."
            reject([((key,), f"has no effect here: {fix}") for key in unused])
        elif self.environment:
            reading = self.changed("format", "encoding", "sheet", "subset", "columns", "builder", "split")
            reading |= self.changed("where", "tools")
            reject([((key,), "does not go with `environment`. Remove it; see `episodes`.") for key in reading])
            if self.episodes.train + self.episodes.held_out + self.episodes.validation > MAX_EPISODES:
                reject([(("episodes",), f"{MAX_EPISODES:,} is the most. Ask for fewer.")])
            return self
        if not self.source.train:
            reject([(("source",), "is required, unless there is `generate` or `environment`. Add it.")])
        if "episodes" in self.model_fields_set:
            reject([(("episodes",), "these come from an `environment`. Add one, or remove this.")])
        if self.options and not (self.builder or self.environment):
            reject([(("options",), "these are a builder's arguments. Add `builder:`, or remove them.")])
        if self.split.by == "row" and self.split.group_by:
            reject([(("split", "by"), "`group_by` already decides each row's split. Remove one of the two.")])
        if self.source.test and self.split.test is not None:
            reject([(("split", "test"), "`source.test` already gives the test rows. Remove one of the two.")])
        if self.source.validation and self.split.validation is not None:
            reject([(("split", "validation"), "`source.validation` already gives these rows. Remove one of the two.")])
        test = 0 if self.source.test else self.split.test_share
        if test + (self.split.validation or 0) > 1:
            reject([(("split", "validation"), f"with a test share of {test:g} it is more than all rows. Lower it.")])
        if self.subset and not self.hub_refs:
            reject([(("subset",), "applies to hf://datasets/ sources only. Remove it.")])
        return self
