"""A stage's key: the hash of what decides its result. Anything else, such as resources and defaults, stays out.

Keys are stored in users' stamps. A change that alters the key of an existing config needs a step in `migrations`,
or it retrains their models.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from snaketune.build import option_order
from snaketune.config import Config, inputs, lockfile
from snaketune.config.document import Key
from snaketune.config.hub import HubRef
from snaketune.errors import UserError
from snaketune.system import hashes
from snaketune.system.user_code import user_function

Stamps = Callable[[str], dict[str, Any] | None]
"""Gives the stamp of an earlier stage, or None if that stage has yet to run."""
Feature = Literal["trivial scores", "leaked rows", "prompt and decoding"]

NOT_WEIGHTS = ("training.json", "loss.csv", "samples.jsonl")
PATTERN = "the files of "
"""Begins the name of an input that stands for all the files that a glob or a path under `~` reaches."""


class MissingInput(UserError):
    def __init__(self, key: Key, message: str) -> None:
        super().__init__(f"{'.'.join(map(str, key))}: {message}")
        self.problem = (key, message)


@dataclass
class Identity:
    """What a stage's result depends on. Its kind fills this in."""

    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """Hashes of the user's files, and commits of Hub names."""
    earlier: dict[str, str] = field(default_factory=dict)
    """Hashes of what earlier stages made, by the part that each plays here."""
    content: list[Any] | None = None
    """If those three hold names or paths that change nothing: the same with contents in their place, settings first."""
    unknown: list[str] = field(default_factory=list)
    """What must be fetched or built before the key is known."""
    endpoints: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The servers behind those of `earlier` that no stage makes, so that DVC would not see them change."""
    changed_outside: str = ""
    """Set while one of `earlier` differs from the stamp's for a cause that DVC does not watch: its new hash."""
    graders: dict[str, int] = field(default_factory=dict)
    """The version of each grader that shapes it. A result of an older one stays current, with a notice."""
    must_hold: set[Feature] = field(default_factory=set)
    """What later stages read of the result. One that an earlier release made without it is made again."""
    labels: dict[str, dict[str, str]] = field(default_factory=dict)
    """Fields of the result's JSON files that name a path, and are rewritten when that moves."""
    paths: dict[str, list[Path]] = field(default_factory=dict)
    """Whatever in the config may name a file, with the files that it does name."""
    missing: dict[str, MissingInput] = field(default_factory=dict)
    sources: list[Path] = field(default_factory=list)
    """The files of rows, beside which their images may lie."""

    @cached_property
    def key(self) -> str:
        content = self.content or [self.settings, self.inputs, self.earlier]
        order = option_order.order_of(content[0])
        return hashes.of_value([*content, order] if order else content)[:32]


class Keys:
    """What kinds fill their identities with. It reads each of the user's files once, however many stages use it."""

    def __init__(self, config: Config, stamps: Stamps) -> None:
        self.config, self.stamps, self.commits = config, stamps, lockfile.read("hub")
        self.adapters = lockfile.read("adapters")
        self._hashed: dict[tuple[Any, ...], dict[str, str]] = {}

    def files(
        self, found: Identity, at: Key, path: str, find: Callable[..., list[Path]] = inputs.source_files, *more: Any
    ) -> dict[str, str]:
        """Return the hashes of the files that `path` names. If there are none, note the config's key `at` as wrong."""
        found.paths.setdefault(path, [])
        if (find, path, *more) not in self._hashed:
            try:
                self._hashed[find, path, *more] = hashes.of_files(find(path, *more))
            except UserError as error:
                found.missing[path] = MissingInput(at, str(error))
                found.unknown.append(path)
                return {}
        found.paths[path] = list(map(Path, self._hashed[find, path, *more]))
        return self._hashed[find, path, *more]

    def code(self, found: Identity, at: Key, name: str | None) -> None:
        """Add the file of a user's `file.py:function`, and the modules that it imports."""
        if function := user_function(name or ""):
            found.inputs |= self.files(found, at, str(function[0]), inputs.code_files)

    def options(self, found: Identity, at: Key, options: dict[str, Any], built_in: bool = False) -> None:
        """Add the files that any option names. The `keys` of a built-in metric are words."""
        plain_paths = set(inputs.option_paths(options))
        for text in inputs.option_texts({**options, "keys": None} if built_in else options):
            if "/" in text or "." in text:  # a user's rule may be about to make it
                found.paths.setdefault(text, [])
            if text in plain_paths:
                found.inputs |= self.files(found, at, text)
            elif inputs.names_data(text):
                files = self.files(found, at, text, inputs.option_files)
                home = Path.home().as_posix() if text.startswith("~") else ""
                anywhere = {path.removeprefix(home): digest for path, digest in files.items()}
                found.inputs[PATTERN + text] = hashes.of_value(anywhere)

    def pin(self, found: Identity, ref: HubRef) -> None:
        """Add the commit of a Hub model or dataset."""
        if commit := self.commits.get(ref.pin):
            found.inputs[f"{ref.kind}s/{ref.repo}@{commit}"] = commit
        else:
            found.unknown.append(ref.repo)

    def has(self, stage: str, pattern: str) -> bool:
        """Return whether an earlier stage made such files. False if it has yet to run."""
        return any(fnmatchcase(file, pattern) for file in (self.stamps(stage) or {}).get("files", ()))

    def made(self, found: Identity, part: str, stage: str, pattern: str = "*") -> None:
        """Add the files of an earlier stage that match the pattern. `part` names them in the reason for a rerun."""
        if stamp := self.stamps(stage):
            files = {file: digest for file, digest in stamp["files"].items() if fnmatchcase(file, pattern)}
            found.earlier[part] = hashes.of_value(files)
        elif stage not in found.unknown:
            found.unknown.append(stage)

    def weights(self, found: Identity, part: str, model: str, labels: bool = False) -> None:
        """Add a trained model's weights. Without `labels`, a path that was rewritten in its files changes nothing."""
        if stamp := self.stamps(f"models/{model}"):
            found.earlier[part] = hash_of_weights(stamp, labels)
        else:
            found.unknown.append(f"models/{model}")


def hash_of_weights(stamp: dict[str, Any], labels: bool) -> str:
    """Return the hash by which later stages know a model.

    An adapter's files say nothing of the weights below it, so the key that the model was made under counts too.
    """
    files = stamp["files"] | ({} if labels else stamp.get("as_made", {}))
    return hashes.of_value([stamp["key"], {name: files[name] for name in files if name not in NOT_WEIGHTS}])
