"""Copies of bundles, with something changed."""

import json
import shutil
from dataclasses import replace

from qsample.bundle import Bundle, write_manifest


def without(bundle, folder, key, name):
    """A copy of `bundle` whose manifest lacks one of its files or graphs."""
    return edited(bundle, folder, lambda manifest: manifest[key].pop(name))


def edited(bundle, folder, edit):
    """A copy of `bundle` whose manifest was changed in place by `edit`, as a user would change it."""
    shutil.copytree(bundle, folder)
    manifest = json.loads((folder / "qsample.json").read_text())
    edit(manifest)
    (folder / "qsample.json").write_text(json.dumps(manifest))
    return folder


def with_files(bundle, folder, files):
    """A copy of `bundle` with other contents in some files, and a manifest that agrees with them."""
    shutil.copytree(bundle, folder)
    manifest = Bundle(folder).manifest
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    write_manifest(folder, replace(manifest, files={}))
    return folder


def with_other_self_test(bundle, folder):
    """A copy of `bundle` on which every runtime seems to sample wrongly, in two steps."""
    test = json.loads((bundle / "self_test.json").read_text())
    for step in test["steps"][:2]:
        step["token"] += 1
    return with_files(bundle, folder, {"self_test.json": json.dumps(test)})
