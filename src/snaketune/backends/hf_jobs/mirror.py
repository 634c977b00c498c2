"""The Hub's copy of a workspace's results, logs and checkpoints, under the paths that they have in the workspace."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from snaketune.backends.hf_jobs.bucket import Bucket
from snaketune.build import stamps, store
from snaketune.build.graph import Stage
from snaketune.build.keys import Identity
from snaketune.build.migrations import trl_defaults
from snaketune.errors import UserError
from snaketune.hub import retries
from snaketune.system.files import STATE, discard, files_under, read_json

BUNDLE = "workspace.tar.gz"
CHECKPOINTS = "checkpoints"


def files_of(stage: Stage) -> dict[str, Path]:
    """Return the files of a stage's result, by their names in the repo."""
    names = [*read_json(stage.result / stamps.NAME)["files"], stamps.NAME]
    return {f"{stage.result}/{name}": stage.result / name for name in names}


class Mirror:
    """A private dataset repo on the Hub, and the files that it held when it was last looked at."""

    def __init__(self, repo: str, bucket: str = "") -> None:
        """With a `bucket`, new checkpoints go there."""
        self.api, self.repo = HfApi(), repo
        self.bucket = Bucket(bucket) if bucket else None
        self.files: set[str] = set()
        self.has_waste = False
        """Whether the history holds a result or checkpoint that has been replaced."""

    def create(self) -> None:
        """Create the repo. It holds the user's data and loses its history, so it must be private and ours alone."""
        retries.patiently(lambda: self.api.create_repo(self.repo, repo_type="dataset", private=True, exist_ok=True))
        retries.patiently(lambda: self.api.auth_check(self.repo, repo_type="dataset", write=True))
        if not retries.patiently(self.refresh):
            raise UserError(
                f"{self.repo} is public, and would show your data. Make it private, or give another --repo."
            )
        if BUNDLE not in self.files and self.files - {".gitattributes"}:
            raise UserError(f"{self.repo} holds other files. Give --repo a new name, for this workspace alone.")

    def refresh(self) -> bool:
        """List the repo's files again, and return whether it is private."""
        info = self.api.dataset_info(self.repo)
        self.files = {sibling.rfilename for sibling in info.siblings or []}
        return bool(info.private)

    def under(self, prefix: str) -> list[str]:
        return sorted(name for name in self.files if name.startswith(f"{prefix}/"))

    def commit(self, files: dict[str, Path], replacing: Sequence[str], message: str) -> None:
        """Upload files and delete what else lies under `replacing`, at once, so that no result is ever half there."""
        if replacing:
            self.refresh()  # an earlier try may have landed though its answer was lost
        before = [name for folder in replacing for name in self.under(folder)]
        gone = [name for name in before if name not in files]
        added = [CommitOperationAdd(name, str(path)) for name, path in files.items()]
        if added or gone:
            operations: list[CommitOperationAdd | CommitOperationDelete] = [*added, *map(CommitOperationDelete, gone)]
            self.api.create_commit(self.repo, operations, commit_message=message, repo_type="dataset")
        self.files = self.files.difference(gone).union(files)
        self.has_waste |= bool(before)

    def get(self, prefix: str, target: Path, only: str = "") -> None:
        """Download a folder of the repo, or `only` one of its files."""
        STATE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=STATE) as scratch:
            for name in [f"{prefix}/{only}"] if only else self.under(prefix):
                fetched = self.api.hf_hub_download(self.repo, name, repo_type="dataset", local_dir=scratch)
                path = target / Path(name).relative_to(prefix)
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(fetched, path)

    def stamp(self, stage: Stage) -> stamps.Stamp | None:
        """Return the stamp of the stage's result in the repo."""
        if f"{stage.result}/{stamps.NAME}" not in self.files:
            return None
        with tempfile.TemporaryDirectory() as scratch:
            self.get(str(stage.result), Path(scratch), only=stamps.NAME)
            return stamps.read(Path(scratch))

    def get_result(self, stage: Stage, key: str) -> None:
        """Download a result among the displaced ones, from where the runner takes it."""
        draft = store.work_folder(stage, key) / "download"
        discard(draft)
        self.get(str(stage.result), draft)
        if (stamps.whole(draft) or {}).get("key") != key:
            raise UserError(f"{stage.id} in {self.repo} does not match its stamp. Run this again, or delete it there.")
        store.keep(stage, key, draft)

    def put_checkpoint(self, stage: Stage, checkpoint: Path, best: Path | None) -> None:
        """Upload a checkpoint and the best one, through hard links, since training may delete them meanwhile."""
        with tempfile.TemporaryDirectory(dir=STATE) as scratch:
            files: dict[str, Path] = {}
            for path in (path for saved in filter(None, {checkpoint, best}) for path in files_under(saved)):
                name = f"{CHECKPOINTS}/{path.relative_to(store.WORK)}"
                files[name] = Path(scratch, str(len(files)))
                os.link(path, files[name])
            if not checkpoint.exists():  # the listing above may lack files
                return
            folder = f"{CHECKPOINTS}/{stage.id}"
            if self.bucket:
                self.bucket.put(files, folder)
            else:
                self.commit(files, [folder], folder)

    def get_checkpoints(self, stage: Stage, identity: Identity) -> None:
        """Download the checkpoints of this work, from the repo and the bucket. Training takes the newest whole one."""
        for key in trl_defaults.keys_for(identity):
            prefix, folder = f"{CHECKPOINTS}/{stage.id}/{key}", store.work_folder(stage, key)
            self.get(prefix, folder)
            if self.bucket:
                self.bucket.get(prefix, folder)
            if folder.exists():
                return

    def free_space(self) -> bool:
        """Squash the history if it holds replaced files, and return whether it did.

        They would count against the user's storage for ever, and not for 36 hours.
        """
        if wasted := self.has_waste:
            self.api.super_squash_history(self.repo, repo_type="dataset")
            self.has_waste = False
        return wasted
