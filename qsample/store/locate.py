"""Find the bundle that `--model` names. On first use it is exported or downloaded into the user's cache."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from qsample import __version__, kernels, user_cache
from qsample.bundle import MANIFEST, SPEECH, Bundle, checksum, is_bundle
from qsample.bundle.folder import wrong_kind
from qsample.errors import ParameterError
from qsample.options import OPTIONS, Options, check_combination, read_options, stored
from qsample.params import BUILT_IN
from qsample.store import cache
from qsample.store import recipe as recipes
from qsample.store.checkpoint import Checkpoint, fetch, identify
from qsample.store.hub.download import download_bundle
from qsample.store.sources import remember

Keywords = Mapping[str, Any]  # the keyword arguments of `export`


class Located(NamedTuple):
    bundle: Bundle
    checkpoint: Checkpoint | None  # None if the model was a bundle already


def locate(model: str | os.PathLike[str], **keywords: Any) -> Bundle:
    """The bundle for `model`. `keywords` are those of `export`, and are ignored if `model` is a bundle already."""
    return locate_with_source(model, {}, implied=keywords).bundle


def locate_with_source(
    model: str | os.PathLike[str], asked: Keywords, *, implied: Keywords | None = None, kinds: Sequence[str] = ()
) -> Located:
    """The bundle for `model`, which must agree with the options `asked` for. Those `implied` shape a new export only.

    A checkpoint whose bundle would not be of one of the given `kinds` is refused before it is exported.
    """
    if not isinstance(model, str | os.PathLike):
        raise ParameterError(f"model must be a name or a path, got {model!r:.60}", field="model")
    if is_bundle(model):
        return Located(_agreeing(Bundle(model), asked), None)

    keywords = {**(implied or {}), **asked}
    options = read_options(keywords)
    recipe = None if options.recipe is None else recipes.read(Path(options.recipe))
    fetched = fetch(model, revision=options.revision, recipe=recipe)
    if fetched.revision and (fetched.folder / MANIFEST).is_file():
        name, commit = fetched.name, fetched.revision
        folder = user_cache.entry(name, ("published", name, commit))
        bundle = cache.filled(folder, f"Downloading {name}", lambda: download_bundle(name, commit, folder))
        return Located(_agreeing(bundle, asked), None)
    checkpoint = identify(fetched, options.base)
    if kinds and (kind := SPEECH if checkpoint.is_speech else "model") not in kinds:
        raise wrong_kind(checkpoint.name, kind)
    return Located(_export_once(model, checkpoint, keywords), checkpoint)


def _agreeing(bundle: Bundle, asked: Keywords) -> Bundle:
    wanted, actual = read_options(asked), bundle.manifest.options
    if wanted.calibration is not None:  # a manifest records only the file's name
        wanted = replace(wanted, calibration=None if wanted.calibration == "none" else Path(wanted.calibration).name)
    for keyword, value in asked.items():
        name = OPTIONS[keyword].name
        has = actual.targets if name == "target" else getattr(actual, name)
        has = bundle.manifest.processing.built_in if name == "processors" else has
        own = getattr(wanted, name)
        agrees = all(each in has for each in own) if OPTIONS[keyword].declared.repeatable else own == has
        if not agrees and value is not None and name != "revision":
            raise ParameterError(
                f"{keyword} is {value!r}, but this bundle was exported with {name} {has!r}. "
                "Leave it out, or name the checkpoint.",
                field=keyword,
            )
    return bundle


def cache_entry(checkpoint: Checkpoint, options: object) -> Path:
    # A folder has no revision, and nor does an adapter's base, so their files' sizes and times stand in for one.
    version = (checkpoint.adapter is None and checkpoint.revision) or [
        (str(path.relative_to(folder)), path.stat().st_size, path.stat().st_mtime_ns)
        for folder in checkpoint.folders
        for path in sorted([*folder.glob("*"), *folder.glob("*/*.jinja")])
        if path.is_file()
    ]
    if isinstance(version, list) and checkpoint.gguf:  # it may be one of several in its folder, or have none
        version += [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in checkpoint.gguf.paths]
    return user_cache.entry(checkpoint.name, (checkpoint.name, version, checkpoint.recipe, options, __version__))


def _export_once(model: str | os.PathLike[str], checkpoint: Checkpoint, keywords: Keywords) -> Bundle:
    from qsample.exporter.pipeline import export

    options = read_options(keywords)
    check_combination(options)
    if own := [each for each in options.processors if not isinstance(each, str) or each not in BUILT_IN]:
        raise ParameterError(  # the cache could not tell when its code, or anything that its code reads, had changed
            f"{own[0]!r:.60} is not one of the built-in processors, {', '.join(BUILT_IN)}. For one of your own, "
            "run `qsample export --processor FILE.py:NAME` first, and then name the bundle.",
            field="processors",
        )
    folder = cache_entry(checkpoint, _cache_key(options, checkpoint))
    pinned: dict[str, Any] = {**keywords, "revision": checkpoint.revision}

    def make() -> None:
        shutil.rmtree(folder, ignore_errors=True)  # an export would take a damaged file for one of the user's
        export(model, folder, progress=True, **pinned)

    remember(checkpoint)  # the entry may be from another user of this cache
    return cache.filled(folder, f"Exporting {checkpoint.name}", make)


def _cache_key(options: Options, checkpoint: Checkpoint) -> dict[str, object]:
    """The options as a cache key. Spelling out a default changes nothing, and a file counts by its content."""
    asked, usual = (checkpoint.with_default_targets(each).targets for each in (options, replace(options, target=())))
    key = stored(options) | {"target": asked, "has_kernels": kernels.library() is not None}
    if asked == usual:  # other targets have types of their own
        key["dtype"] = options.dtype or checkpoint.recipe.dtype or "float32"
    if checkpoint.base:
        key["base"] = checkpoint.base.name, checkpoint.base.revision
    if options.processors:
        key["processors"] = sorted(set(options.processors))
    text = Path(options.calibration or "").expanduser()
    if options.calibration not in ("self", "none") and text.is_file():
        key["calibration"] = checksum(text)
    return key
