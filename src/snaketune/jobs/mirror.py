"""The repo's copy of a workspace's results and checkpoints, under the paths that they have in the workspace."""

import os
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from snaketune.errors import UserError
from snaketune.stages import stamps, store
from snaketune.stages.files import STATE, discard, files_under, read_json
from snaketune.stages.graph import Stage

BUNDLE = "workspace.tar.gz"
CHECKPOINTS = "checkpoints"


class Mirror:
    def __init__(self, repo: str) -> None:
        self.api, self.repo = HfApi(), repo
        self.files: set[str] = set()

    def create(self) -> None:
        """Its history gets squashed and it holds the user's data, so it must be private and serve nothing else."""
        self.api.create_repo(self.repo, repo_type="dataset", private=True, exist_ok=True)
        if not self.refresh():
            raise UserError(
                f"{self.repo} is public, and would show your data. Make it private, or give another --repo."
            )
        if BUNDLE not in self.files and self.files - {".gitattributes"}:
            raise UserError(f"{self.repo} holds other files. Give --repo a new name, for this workspace alone.")

    def refresh(self) -> bool:
        """Returns whether the repo is private."""
        info = self.api.dataset_info(self.repo)
        self.files = {sibling.rfilename for sibling in info.siblings or []}
        return bool(info.private)

    def under(self, prefix: str) -> list[str]:
        return sorted(name for name in self.files if name.startswith(f"{prefix}/"))

    def put(self, files: dict[str, Path], replacing: str = "") -> None:
        """One commit, so that the repo never holds half of a result. It deletes what else lies under `replacing`."""
        gone = [name for name in self.under(replacing) if name not in files] if replacing else []
        added = [CommitOperationAdd(name, str(path)) for name, path in files.items()]
        if added or gone:
            operations: list[CommitOperationAdd | CommitOperationDelete] = [*added, *map(CommitOperationDelete, gone)]
            self.api.create_commit(self.repo, operations, commit_message=replacing or "submit", repo_type="dataset")
        self.files = self.files.difference(gone).union(files)

    def get(self, prefix: str, target: Path, only: str = "") -> None:
        STATE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=STATE) as scratch:
            for name in [f"{prefix}/{only}"] if only else self.under(prefix):
                fetched = self.api.hf_hub_download(self.repo, name, repo_type="dataset", local_dir=scratch)
                path = target / Path(name).relative_to(prefix)
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(fetched, path)

    def stamp(self, stage: Stage) -> stamps.Stamp | None:
        if f"{stage.result}/{stamps.NAME}" not in self.files:
            return None
        with tempfile.TemporaryDirectory() as scratch:
            self.get(str(stage.result), Path(scratch), only=stamps.NAME)
            return stamps.read(Path(scratch))

    def put_result(self, stage: Stage) -> None:
        names = [*read_json(stage.result / stamps.NAME)["files"], stamps.NAME]
        self.put({f"{stage.result}/{name}": stage.result / name for name in names}, str(stage.result))

    def get_result(self, stage: Stage, key: str) -> None:
        """It joins the displaced results, from where the runner takes it if the config wants that key."""
        draft = store.work_folder(stage, key) / "download"
        discard(draft)
        self.get(str(stage.result), draft)
        if not stamps.holds(draft, key):
            raise UserError(f"{stage.id} in {self.repo} does not match its stamp. Run this again, or delete it there.")
        kept = store.kept_folder(stage, key)
        kept.parent.mkdir(parents=True, exist_ok=True)
        discard(kept)
        draft.rename(kept)

    def put_checkpoint(self, stage: Stage, checkpoint: Path, best: Path | None) -> None:
        """Through hard links, since training may delete the checkpoint while it is being sent."""
        with tempfile.TemporaryDirectory(dir=STATE) as scratch:
            files: dict[str, Path] = {}
            for path in (path for folder in filter(None, {checkpoint, best}) for path in files_under(folder)):
                name = f"{CHECKPOINTS}/{path.relative_to(store.WORK)}"
                files[name] = Path(scratch, str(len(files)))
                os.link(path, files[name])
            if checkpoint.exists():  # or else the listing above may lack files
                self.put(files, f"{CHECKPOINTS}/{stage.id}")

    def forget_history(self) -> None:
        """Otherwise every replaced checkpoint would count against the user's storage for ever."""
        self.api.super_squash_history(self.repo, repo_type="dataset")
