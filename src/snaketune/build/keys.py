"""What decides a stage's result. Anything else, such as resources, logging and defaults, stays out.

Keys are stored in users' stamps. A change that alters the key of an existing config retrains their models.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from snaketune.build.graph import Stage
from snaketune.config import Config, inputs, lockfile
from snaketune.config.document import Key
from snaketune.config.hub import HubRef
from snaketune.errors import UserError
from snaketune.system import hashes
from snaketune.system.user_code import user_function

Stamps = Callable[[str], dict[str, Any] | None]
"""The stamp of an earlier stage, or None if that stage has yet to run."""

NOT_WEIGHTS = ("training.json", "loss.csv", "samples.jsonl")


class MissingInput(UserError):
    def __init__(self, key: Key, message: str) -> None:
        super().__init__(f"{'.'.join(map(str, key))}: {message}")
        self.problem = (key, message)


@dataclass
class Identity:
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """Hashes of the user's files, and commits of Hub names."""
    earlier: dict[str, str] = field(default_factory=dict)
    """Hashes of what earlier stages made, by the part that each plays here."""
    unknown: list[str] = field(default_factory=list)
    """What must be fetched or built before the key is known."""
    watched: dict[str, str] = field(default_factory=dict)
    """Further inputs that a result must match. They stand beside the key, since stored keys lack them."""
    watched_since: dict[str, int] = field(default_factory=dict)
    """For one of those that older results need not match, the kind's first version that has it."""
    content_key: str = ""
    """Where the key holds names or paths: a hash of the same with contents in their place."""
    former_content_key: str = ""
    """As older stamps have it, without the models of the judges. Such a stamp gets `nameless` as a supplement."""
    endpoints: dict[str, str] = field(default_factory=dict)
    """Those of `earlier` that no stage makes, so that DVC would not see them change."""
    graders: dict[str, int] = field(default_factory=dict)
    """The version of each grader that shapes it. A result of an older one stays current, with a notice."""
    least_version: int = 0
    """Of its kind. An older result lacks something that a later stage now reads, and is made again."""
    labels: dict[str, dict[str, str]] = field(default_factory=dict)
    """Fields of the result's JSON files that name a path, and are rewritten when that moves."""
    paths: dict[str, list[Path]] = field(default_factory=dict)
    """Whatever in the config may name a file, with the files that it does name."""
    missing: dict[str, MissingInput] = field(default_factory=dict)

    @cached_property
    def key(self) -> str:
        return hashes.of_value([self.settings, self.inputs, self.earlier])[:32]


class Keys:
    """What kinds make their identities from. It reads each of the user's files once, however many stages use it."""

    def __init__(self, config: Config, stamps: Stamps) -> None:
        self.config, self.stamps, self.commits = config, stamps, lockfile.read("hub")
        self.adapters = lockfile.read("adapters")
        self._hashed: dict[tuple[Any, ...], dict[str, str]] = {}

    def of(self, stage: Stage) -> Identity:
        found = Identity()
        stage.kind.identify(self, stage, found)
        return found

    def files(
        self, found: Identity, at: Key, path: str, find: Callable[..., list[Path]] = inputs.source_files, *more: Any
    ) -> dict[str, str]:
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
        if function := user_function(name or ""):
            found.inputs |= self.files(found, at, str(function[0]), inputs.code_files)

    def options(self, found: Identity, at: Key, options: dict[str, Any], built_in: bool = False) -> None:
        """The `keys` of a built-in metric are words."""
        keyed = set(inputs.option_paths(options))
        for text in inputs.option_texts({**options, "keys": None} if built_in else options):
            if "/" in text or "." in text:  # a user's rule may be about to make it
                found.paths.setdefault(text, [])
            if text in keyed:
                found.inputs |= self.files(found, at, text)
            elif inputs.names_data(text):
                files = self.files(found, at, text, inputs.option_files)
                home = Path.home().as_posix() if text.startswith("~") else ""
                found.watched[text] = hashes.of_value({path.removeprefix(home): each for path, each in files.items()})

    def pin(self, found: Identity, ref: HubRef) -> None:
        if commit := self.commits.get(ref.pin):
            found.inputs[f"{ref.kind}s/{ref.repo}@{commit}"] = commit
        else:
            found.unknown.append(ref.repo)

    def has(self, stage: str, pattern: str) -> bool:
        """Whether an earlier stage made such files. False if it has yet to run."""
        return any(fnmatchcase(file, pattern) for file in (self.stamps(stage) or {}).get("files", ()))

    def made(self, found: Identity, part: str, stage: str, pattern: str = "*") -> None:
        if stamp := self.stamps(stage):
            files = {file: digest for file, digest in stamp["files"].items() if fnmatchcase(file, pattern)}
            found.earlier[part] = hashes.of_value(files)
        elif stage not in found.unknown:
            found.unknown.append(stage)
