"""As much of the Hub as the real client needs: repos, commits, tags, downloads, buckets, and jobs that really run.

It refuses what the Hub refuses: by the token, by the count of commits and requests, and by the private quota.
"""

import base64
import hashlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlparse

import yaml

TOKEN = "hf_test_token_for_the_local_server"
READ_TOKEN = "hf_test_token_that_may_only_read"
NARROW_TOKEN = "hf_test_token_that_is_fine_grained"
"""It may write to the user's repos, but may neither read gated ones nor make buckets."""
TOKENS = (TOKEN, READ_TOKEN, NARROW_TOKEN)
WRITING = ("commit", "tag", "super-squash", "xet-write-token", "batch")
FULL = "Private repository storage limit reached, please upgrade your plan to increase your private storage limit"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.repos, self.jobs, self.requests = folder, {}, [], []
        self.blobs, self.messages = {}, []
        self.failures = {}
        """For a part of a path, the statuses that its next requests get."""
        self.buckets, self.gated, self.squashed = {}, {}, []
        """`gated` says, for a repo, whether the user has accepted its terms."""
        self.limits = {"commits": (128, 3600), "api": (1000, 300)}
        """How many in a window of how many seconds."""
        self.windows, self.quota = {}, 100 * 10**9
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        self.folder.mkdir()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        for job in self.jobs:
            self.kill(job)
        self.shutdown()
        self.server_close()

    def variables(self, home="home", token=TOKEN):
        settings = {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": token, "NO_PROXY": "127.0.0.1"}
        return settings | {"HF_HOME": str(self.folder / home), "HF_HUB_CACHE": str(self.folder / home / "hub")}

    def commit(self, repo, files, private=True):
        entry = self.repos.setdefault(repo, {"private": private, "commits": {}, "tags": {}})
        entry["main"] = hashlib.sha1(f"{repo} {len(entry['commits'])}".encode()).hexdigest()
        entry["commits"][entry["main"]] = files
        return entry["main"]

    def files(self, repo):
        return self.repos[repo]["commits"][self.repos[repo]["main"]]

    def wait(self, limit):
        """Counts one more, or gives the seconds until the window ends."""
        most, seconds = self.limits[limit]
        start, count = self.windows.get(limit, (-math.inf, 0))
        if time.monotonic() >= start + seconds:
            start, count = time.monotonic(), 0
        self.windows[limit] = start, count + 1
        return math.ceil(start + seconds - time.monotonic()) if count >= most else 0

    def used(self):
        """A repo's large files count after they are deleted, and for 36 hours after a squash. A bucket's do not."""
        trees = (files for repo in self.repos.values() if repo["private"] for files in repo["commits"].values())
        large = {content for files in trees for name, content in files.items() if is_large(name)}
        stored = (file["size"] for bucket in self.buckets.values() for file in bucket["files"].values())
        return sum(map(len, large)) + sum(stored)

    def xet_size(self, digest):
        """The real Xet client stores in a folder. A shard lists a file as its hash, then 48 bytes for each piece."""
        raw = b"".join(bytes.fromhex(digest[at : at + 16])[::-1] for at in range(0, 64, 16))
        for shard in self.folder.glob("xet/xet/xorbs/shards/*.mdb"):
            if entry := shard.read_bytes().partition(raw)[2]:
                pieces = int.from_bytes(entry[4:8], "little")
                return sum(int.from_bytes(entry[52 + 48 * n : 56 + 48 * n], "little") for n in range(pieces))
        raise LookupError(f"{digest} was not uploaded")

    def start_job(self, spec):
        """On a machine of its own: no cache, and nothing of the user's but what the job's spec holds."""
        home = f"machine-{len(self.jobs)}"
        (self.folder / home).mkdir()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        bare = {"PATH": path, "HOME": str(self.folder / home), "TMPDIR": str(self.folder / home), "PIP_NO_INDEX": "1"}
        variables = bare | self.variables(home, "") | spec["environment"] | spec["secrets"] | {"OMP_NUM_THREADS": "1"}
        log = self.folder / home / "output"
        with log.open("w") as file:
            process = subprocess.Popen(
                spec["command"], cwd=log.parent, env=variables, stdout=file, stderr=file, start_new_session=True
            )
        self.jobs.append({"spec": spec, "process": process, "log": log})

    def kill(self, job):
        with suppress(ProcessLookupError):
            os.killpg(job["process"].pid, signal.SIGKILL)
        job["process"].wait()


def is_large(path):
    return path.endswith((".safetensors", ".pt", ".gguf"))


def upload_mode(path, files):
    """With the hash of what the repo holds under that name: git's for a small file, SHA-256 for a large one."""
    large, held = is_large(path), files.get(path)
    mode = {"path": path, "uploadMode": "lfs" if large else "regular", "shouldIgnore": False}
    if held is None:
        return mode
    return mode | {
        "oid": (hashlib.sha256(held) if large else hashlib.sha1(b"blob %d\0%b" % (len(held), held))).hexdigest()
    }


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, message, code=None, **headers):
        headers |= {"X_Error_Code": code} if code else {}
        return self.reply({"error": message}, status, X_Error_Message=message, **headers)

    def may_write(self, name):
        return self.token in (TOKEN, NARROW_TOKEN) and name.split("/")[-2] == "me"

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        allowed = self.token in TOKENS
        hub.requests.append(path)
        if waiting := next((statuses for part, statuses in hub.failures.items() if part in path and statuses), None):
            return self.reply({"error": "Not now"}, waiting.pop(0), Retry_After=0)
        if path.startswith("/api/") and (seconds := hub.wait("api")):
            return self.refuse(429, "Too many requests", RateLimit=f'"api";r=0;t={seconds}')
        if path.startswith("/blobs/"):
            hub.blobs[path.rpartition("/")[2]] = body
            return self.reply({})
        if found := re.fullmatch(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/([\w-]+)(?:/(.+))?)?", path):
            name, action, rest = f"{found[1]}s/{found[2]}", found[3] or "revision", found[4] or "main"
            if action == "auth-check":
                action, rest = f"may-{found[4] or 'read'}", "main"
            elif action == "tree":
                rest, _, body = rest.partition("/")
            return self.repo(name, action, rest, body, allowed)
        if found := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self.repo(f"{found[1] or 'models/'}{found[2]}", "resolve", found[3], found[4], allowed)
        if not allowed:
            return self.reply({"error": "Invalid credentials"}, 401)
        if found := re.fullmatch(r"(?:/api)?/buckets/([^/]+/[^/]+)(?:/([\w-]+)(?:/(.+))?)?", path):
            return self.bucket(found[1], found[2], found[3] or "", body)
        if path == "/api/whoami-v2":
            return self.reply({"name": "me", "type": "user", "orgs": []})
        if path == "/api/validate-yaml":
            metadata = yaml.safe_load(json.loads(body)["content"].split("---")[1])
            names = [metadata.get("base_model", "a/b"), *metadata.get("datasets", [])]
            errors = [{"message": f"{name} is no Hub id"} for name in names if not re.fullmatch(r"\w\S*/[\w.-]+", name)]
            return self.reply({"errors": errors}, 400 if errors else 200)
        if path.endswith(".git/info/lfs/objects/batch"):
            if not self.may_write(path.partition(".git/")[0]):
                return self.refuse(403, "This token may not write")
            objects = json.loads(body)["objects"]
            for each in (each for each in objects if each["oid"] not in hub.blobs):
                each["actions"] = {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}
            return self.reply({"objects": objects})
        if path == "/api/repos/create":
            spec = json.loads(body)
            name = f"{spec.get('type', 'model')}s/{spec['organization']}/{spec['name']}"
            if not self.may_write(name):
                return self.refuse(403, "You don't have the rights to create a repo under this namespace")
            if not (there := name in hub.repos):
                hub.commit(name, {".gitattributes": b""}, spec.get("visibility") == "private" or spec.get("private"))
            return self.reply({"url": f"{hub.url}/{name.removeprefix('models/')}"}, 409 if there else 200)
        if found := re.fullmatch(r"/api/(spaces/[^/]+/[^/]+)", path):
            return self.repo(found[1], "revision", "main", body, allowed)
        if found := re.fullmatch(r"/api/jobs/me(?:/(\d+))?(/logs)?", path):
            if found[1] is None and self.token == READ_TOKEN:
                return self.refuse(403, "This token may not start jobs")
            if found[1] is None:
                hub.start_job(json.loads(body))
            return self.job(int(found[1] or len(hub.jobs) - 1), found[2])
        return self.reply({"error": f"no route {path}"}, 404)

    do_POST = do_PUT = do_HEAD = do_GET

    def repo(self, name, action, revision, body, allowed):
        entry = self.server.repos.get(name)
        if entry is None or (entry["private"] and not allowed):
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        commit = entry["main"] if revision == "main" else entry["tags"].get(revision, revision)
        if (files := entry["commits"].get(commit)) is None:
            return self.reply({"error": "Revision not found"}, 404, X_Error_Code="RevisionNotFound")
        if action in (*WRITING, "may-write") and not self.may_write(name):
            return self.refuse(403, "This token may not write")
        if name in self.server.gated and action in ("resolve", "may-read") and body != "README.md":
            if self.token == NARROW_TOKEN:  # with no error code
                return self.refuse(403, "Please enable access to public gated repositories in your fine-grained token")
            if not (allowed and self.server.gated[name]):
                return self.refuse(403 if allowed else 401, "Access to this repo is restricted", "GatedRepo")
        if action.startswith("may-"):
            return self.reply({})
        if action == "xet-write-token":
            return self.xet_token()
        if action in ("tree", "paths-info"):
            return self.listing(files, action, body)
        if action == "revision":
            siblings = [{"rfilename": file} for file in files]
            return self.reply({"id": name, "sha": commit, "private": bool(entry["private"]), "siblings": siblings})
        if action == "resolve":
            if body not in files:
                return self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            return self.reply(files[body], ETag=f'"{hashlib.sha1(files[body]).hexdigest()}"', X_Repo_Commit=commit)
        if action == "preupload":
            return self.reply({"files": [upload_mode(each["path"], files) for each in json.loads(body)["files"]]})
        if action == "tag":
            if (tag := json.loads(body)["tag"]) in entry["tags"]:
                return self.reply({"error": "Tag exists"}, 409)
            entry["tags"][tag] = commit
            return self.reply({})
        if action == "commit":
            if seconds := self.server.wait("commits"):  # requests of other kinds are still to be had
                said = "You have exceeded the rate limit for repository commits. You can retry this action in"
                return self.refuse(429, f"{said} {seconds} seconds.", RateLimit='"api";r=900;t=100')
            files, lines = dict(files), list(map(json.loads, body.splitlines()))
            held = {hashlib.sha256(each).hexdigest() for tree in entry["commits"].values() for each in tree.values()}
            large = [line["value"] for line in lines if line["key"] == "lfsFile"]
            more = sum(each["size"] for each in large if each["oid"] not in held)
            if entry["private"] and more and self.server.used() + more > self.server.quota:
                return self.refuse(400, FULL)
            for line in lines:
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "lfsFile":
                    files[line["value"]["path"]] = self.blob(line["value"]["oid"])
                elif line["key"] == "header":
                    self.server.messages.append(line["value"]["summary"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            commit = self.server.commit(name, files)
            url = f"{self.server.url}/{name.removeprefix('models/')}/commit/{commit}"
            return self.reply({"commitUrl": url, "commitOid": commit})
        self.server.squashed += [name] * (action == "super-squash")
        return self.reply({}, 200 if action == "super-squash" else 404)

    def blob(self, oid):
        """Of a file that came through Xet only the hash is known."""
        by_xet = any("s/me/" in path and "xet-write-token/" in path for path in self.server.requests)
        return oid.encode() if by_xet and oid not in self.server.blobs else self.server.blobs[oid]

    def listing(self, files, action, asked):
        entries = {str(up): {"type": "directory", "size": 0} for file in files for up in Path(file).parents[:-1]}
        entries |= {file: {"type": "file", "size": len(content)} for file, content in files.items()}
        if action == "paths-info":
            names = [name for name in parse_qs(asked.decode())["paths"] if name in entries]
        elif asked and asked not in entries:
            return self.refuse(404, "Entry not found", "EntryNotFound")
        else:
            deep = "recursive=true" in self.path.lower()
            names = [name for name in entries if Path(asked) in Path(name).parents[: None if deep else 1]]
        return self.reply([entries[name] | {"path": name, "oid": "0" * 40} for name in names])

    def xet_token(self):
        return self.reply({"casUrl": f"local://{self.server.folder}/xet", "accessToken": "x", "exp": 2**33})

    def bucket(self, name, action, rest, body):
        hub = self.server
        making = action is None and self.command == "POST"
        if (making or action in WRITING) and (self.token != TOKEN or not self.may_write(name)):
            return self.refuse(403, "This token may not write to buckets")
        if making:
            there, private = name in hub.buckets, json.loads(body).get("visibility") == "private"
            hub.buckets.setdefault(name, {"private": private, "files": {}})
            return self.reply({"url": f"{hub.url}/buckets/{name}"}, 409 if there else 200)
        if name not in hub.buckets:
            return self.refuse(404, "Bucket not found", "RepoNotFound")
        files = hub.buckets[name]["files"]
        if action is None:
            sizes = {"size": sum(file["size"] for file in files.values()), "totalFiles": len(files)}
            made = {"id": name, "private": hub.buckets[name]["private"], "createdAt": "2026-01-01T00:00:00.000Z"}
            return self.reply(made | sizes)
        if action.startswith("xet-"):
            return self.xet_token()
        if action == "tree":
            return self.reply([file for path, file in files.items() if path.startswith(rest)])
        if action == "paths-info":
            return self.reply([files[path] for path in json.loads(body)["paths"] if path in files])
        if action == "resolve":
            found, route = files[rest], f"{hub.url}/api/buckets/{name}/xet-read-token"
            return self.reply(b"", X_Xet_Hash=found["xetHash"], X_Xet_Refresh_Route=route, X_Linked_Size=found["size"])
        lines = list(map(json.loads, body.splitlines()))
        added = {
            line["path"]: line | {"type": "file", "size": hub.xet_size(line["xetHash"]), "mtime": None}
            for line in lines
            if line["type"] == "addFile"
        }
        if added and hub.used() + sum(file["size"] for path, file in added.items() if path not in files) > hub.quota:
            return self.refuse(403, FULL)
        gone = {line["path"] for line in lines if line["type"] == "deleteFile"}
        hub.buckets[name]["files"] = {path: file for path, file in (files | added).items() if path not in gone}
        return self.reply({"success": True, "failed": []})

    def job(self, number, logs):
        if number >= len(self.server.jobs):
            return self.refuse(404, "Job not found")
        job = self.server.jobs[number]
        if logs:
            while job["process"].poll() is None:
                time.sleep(0.1)
            events = "".join(f"data: {json.dumps({'data': line})}\n\n" for line in job["log"].read_text().splitlines())
            return self.reply(events.encode(), Content_Type="text/event-stream")
        stage = {None: "RUNNING", 0: "COMPLETED"}.get(job["process"].poll(), "ERROR")
        return self.reply(
            {"id": str(number), "owner": {"id": "1", "name": "me", "type": "user"}, "status": {"stage": stage}}
        )
