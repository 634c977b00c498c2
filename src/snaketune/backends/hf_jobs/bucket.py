"""A job's checkpoints. A Storage Bucket frees a deleted file's space at once, and has no commits to count."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import BucketBatchError

from snaketune.errors import UserError
from snaketune.hub import retries
from snaketune.terminal import say


class Bucket:
    """A Storage Bucket on the Hub, as a tree of files."""

    def __init__(self, name: str) -> None:
        self.api, self.name = HfApi(), name

    def create(self) -> bool:
        """Create it as private, and return whether this token can have it."""
        try:
            retries.patiently(lambda: self.api.create_bucket(self.name, private=True, exist_ok=True))
            if not retries.patiently(lambda: self.api.bucket_info(self.name)).private:
                raise UserError(
                    f"the bucket {self.name} is public, and would show your checkpoints. Make it private, or give "
                    "another --repo."
                )
            # Making one that exists succeeds for anyone who can read it. This deletes nothing, and needs the right to.
            with suppress(BucketBatchError):
                retries.patiently(lambda: self.api.batch_bucket_files(self.name, delete=[".snaketune-may-write"]))
        except Exception as error:
            if retries.status(error) not in (401, 403, 404):
                raise
            say(
                f"warning: cannot write to a bucket {self.name}: {retries.problem(error)}. Checkpoints go to the "
                "repo, where a replaced one counts against your storage for up to 36 hours. To avoid that, use a "
                "token that may make buckets."
            )
            return False
        return True

    def under(self, prefix: str) -> list[str]:
        """List the files in one of its folders."""
        listed = self.api.list_bucket_tree(self.name, recursive=True)
        return sorted(each.path for each in listed if each.type == "file" and each.path.startswith(f"{prefix}/"))

    def put(self, files: dict[str, Path], replacing: str) -> None:
        """Upload files, then delete what else lies under `replacing`. In two batches, since one may land in part."""
        self.api.batch_bucket_files(self.name, add=[(path, name) for name, path in files.items()])
        self.api.batch_bucket_files(self.name, delete=[name for name in self.under(replacing) if name not in files])

    def get(self, prefix: str, target: Path) -> None:
        self.api.download_bucket_files(
            self.name, [(name, target / Path(name).relative_to(prefix)) for name in self.under(prefix)]
        )
