"""As much of the Hub as the real client needs: repos, commits, tags, downloads, and jobs that really run."""

import base64
import hashlib
import json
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
from urllib.parse import unquote, urlparse

import yaml

TOKEN = "hf_test_token_for_the_local_server"
READ_TOKEN = "hf_test_token_that_may_only_read"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.repos, self.jobs, self.requests = folder, {}, [], []
        self.blobs, self.messages = {}, []
        self.failures = {}
        """For a part of a path, the statuses that its next requests get."""
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        self.folder.mkdir()
        threading.Thread(target=self.serve_forever, daemon=True).start()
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


def upload_mode(path, files):
    """With the hash of what the repo holds under that name: git's for a small file, SHA-256 for a large one."""
    large, held = path.endswith(".safetensors"), files.get(path)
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

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        allowed = token in (TOKEN, READ_TOKEN)
        hub.requests.append(path)
        if waiting := next((statuses for part, statuses in hub.failures.items() if part in path and statuses), None):
            return self.reply({"error": "Not now"}, waiting.pop(0), Retry_After=0)
        if token == READ_TOKEN and self.command not in ("GET", "HEAD"):
            return self.reply({"error": "This token may not write"}, 403)
        if path.startswith("/blobs/"):
            hub.blobs[path.rpartition("/")[2]] = body
            return self.reply({})
        if found := re.fullmatch(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/([\w-]+)/(.+))?", path):
            return self.repo(f"{found[1]}s/{found[2]}", found[3] or "revision", found[4] or "main", body, allowed)
        if found := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self.repo(f"{found[1] or 'models/'}{found[2]}", "resolve", found[3], found[4], allowed)
        if not allowed:
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/whoami-v2":
            return self.reply({"name": "me", "type": "user", "orgs": []})
        if path == "/api/validate-yaml":
            metadata = yaml.safe_load(json.loads(body)["content"].split("---")[1])
            names = [metadata.get("base_model", "a/b"), *metadata.get("datasets", [])]
            errors = [{"message": f"{name} is no Hub id"} for name in names if not re.fullmatch(r"\w\S*/[\w.-]+", name)]
            return self.reply({"errors": errors}, 400 if errors else 200)
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in (each for each in objects if each["oid"] not in hub.blobs):
                each["actions"] = {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}
            return self.reply({"objects": objects})
        if path == "/api/repos/create":
            spec = json.loads(body)
            name = f"{spec.get('type', 'model')}s/{spec['organization']}/{spec['name']}"
            if name not in hub.repos:
                hub.commit(name, {".gitattributes": b""}, spec.get("visibility") == "private" or spec.get("private"))
            return self.reply({"url": f"{hub.url}/{name.removeprefix('models/')}"})
        if found := re.fullmatch(r"/api/jobs/me(?:/(\d+))?(/logs)?", path):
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
            files = dict(files)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "lfsFile":
                    files[line["value"]["path"]] = self.server.blobs[line["value"]["oid"]]
                elif line["key"] == "header":
                    self.server.messages.append(line["value"]["summary"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            commit = self.server.commit(name, files)
            url = f"{self.server.url}/{name.removeprefix('models/')}/commit/{commit}"
            return self.reply({"commitUrl": url, "commitOid": commit})
        return self.reply({}, 200 if action == "super-squash" else 404)

    def job(self, number, logs):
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
