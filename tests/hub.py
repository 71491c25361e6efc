"""A stand-in for the Hugging Face Hub on loopback, enough for the real client to publish to and download from."""

import base64
import hashlib
import json
import os
import re
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import yaml
from huggingface_hub import constants, hf_api

USER = "tester"  # owns a repo that is created without a namespace
_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree|preupload|commit)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class _Refusal(Exception):
    """Its arguments are a status, and the Hub's error code."""


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def commit_id(files):
    return hashlib.sha1(repr(sorted((path, blob_id(content)) for path, content in files.items())).encode()).hexdigest()


class Hub:
    """`repos[(repo_type, repo_id)]` maps a path to its bytes, and a test may change it. No history is kept."""

    def __init__(self, url):
        self.url = url
        self.repos = {}
        self.private = set()
        self.commits = []  # (repo_type, repo_id, the paths added) of each that succeeded
        self.requests = []  # (method, path)
        self.fail_commits = 0  # this many of the next commits fail
        self.fail_everything = False
        self.failure_status = 403  # the client backs off and retries on 429 and 5xx

    def answer(self, method, target, body):
        url = urlsplit(target)
        self.requests.append((method, url.path))
        if self.fail_everything:
            raise _Refusal(self.failure_status, "Refused")
        if url.path == "/api/whoami-v2":
            return {"name": USER, "type": "user", "orgs": []}
        if url.path == "/api/validate-yaml":
            return _validate(json.loads(body)["content"])
        if url.path == "/api/repos/create":
            return self._create(json.loads(body))
        if not (match := _API.fullmatch(url.path) or _FILE.fullmatch(url.path)):
            raise _Refusal(404, "NotFound")
        kind, repo_id, action, revision, path = match.groups()
        key, path = (kind or "model", repo_id), unquote(path or "")
        if key not in self.repos:
            raise _Refusal(404, "RepoNotFound")
        files = self.repos[key]
        sha = commit_id(files)
        if revision not in (None, "main", sha):
            raise _Refusal(404, "RevisionNotFound")
        if action == "tree":
            return _tree(files, path, parse_qs(url.query).get("recursive", [""])[0].lower() == "true")
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            return {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}
        if action == "commit":
            return self._commit(key, [json.loads(line) for line in body.splitlines()])
        if action == "resolve":
            if path not in files:
                raise _Refusal(404, "EntryNotFound")
            return files[path], {"X-Repo-Commit": sha, "ETag": f'"{blob_id(files[path])}"'}
        siblings = [{"rfilename": path} for path in files]
        return {"id": repo_id, "sha": sha, "private": key in self.private, "siblings": siblings}

    def _link(self, kind, repo_id):
        return f"{self.url}/{'datasets/' * (kind == 'dataset')}{repo_id}"

    def _create(self, asked):
        key = (asked.get("type") or "model", f"{asked.get('organization') or USER}/{asked['name']}")
        if key in self.repos:
            raise _Refusal(409, "RepoExists", {"url": self._link(*key)})
        self.repos[key] = {".gitattributes": b"*.onnx filter=lfs diff=lfs merge=lfs -text\n"}
        if asked.get("private") or asked.get("visibility") == "private":
            self.private.add(key)
        return {"url": self._link(*key)}

    def _commit(self, key, lines):
        if self.fail_commits:
            self.fail_commits -= 1
            raise _Refusal(self.failure_status, "Refused")
        files, added = dict(self.repos[key]), []
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "header" and value.get("parentCommit") not in (None, commit_id(self.repos[key])):
                raise _Refusal(412, "ParentMoved")
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
                added.append(value["path"])
            if kind == "deletedFile" and files.pop(value["path"], None) is None:
                raise _Refusal(404, "EntryNotFound")
            if kind == "deletedFolder":
                files = {p: content for p, content in files.items() if not p.startswith(f"{value['path'].strip('/')}/")}
        self.repos[key].clear()
        self.repos[key].update(files)
        self.commits.append((*key, added))
        return {"commitUrl": f"{self._link(*key)}/commit/{commit_id(files)}", "commitOid": commit_id(files)}


def _validate(card):
    try:
        yaml.safe_load(card.split("\n---")[0] if card.startswith("---") else "")
    except yaml.YAMLError as error:
        raise _Refusal(400, "InvalidCard", {"errors": [{"message": str(error)}]}) from error
    return {"errors": [], "warnings": []}


def _tree(files, folder, recursive):
    prefix, entries = f"{folder.strip('/')}/".lstrip("/"), {}
    for path in sorted(path for path in files if path.startswith(prefix)):
        parts = path.removeprefix(prefix).split("/")
        for depth in range(1, len(parts) + 1 if recursive else 2):
            name = prefix + "/".join(parts[:depth])
            kind, content = ("file", files[path]) if name == path else ("directory", b"")
            entries[name] = {"type": kind, "path": name, "size": len(content), "oid": blob_id(content)}
    if prefix and not entries:
        raise _Refusal(404, "EntryNotFound")
    return list(entries.values())


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        status, body = 200, self.rfile.read(int(self.headers.get("Content-Length") or 0))
        try:
            with self.server.lock:
                answer = self.server.hub.answer(self.command, self.path, body)
            content, headers = answer if isinstance(answer, tuple) else (json.dumps(answer).encode(), {})
        except _Refusal as refusal:
            status, code, *details = refusal.args
            content = json.dumps({"error": code, **dict(*details)}).encode()
            headers = {"X-Error-Code": code, "X-Error-Message": code}
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = respond

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub():
    """Within it, this process and those that it starts know no other Hub, and have an empty Hub cache."""
    with ExitStack() as stack:
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        url, home = f"http://127.0.0.1:{server.server_port}", stack.enter_context(tempfile.TemporaryDirectory())
        server.hub, server.lock = Hub(url), threading.Lock()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)

        settings = {"HF_HOME": home, "HF_HUB_CACHE": f"{home}/hub", "HF_TOKEN_PATH": f"{home}/token"}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}
        environment = {name: str(value) for name, value in settings.items()}
        environment |= {"HF_ENDPOINT": url, "HF_TOKEN": "hf_stand_in", "NO_PROXY": "*", "no_proxy": "*"}
        stack.enter_context(mock.patch.dict(os.environ, environment))
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        stack.enter_context(
            mock.patch.multiple(constants, ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template, **settings)
        )
        stack.enter_context(mock.patch.object(hf_api.api, "endpoint", url))  # behind the module-level functions
        huggingface_hub.close_session()  # a client reads the proxy settings when it is made
        stack.callback(huggingface_hub.close_session)
        yield server.hub
