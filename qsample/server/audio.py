"""The routes that turn speech into text: `/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import json
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from fastapi import Request, Response
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import Send

from qsample.audio.languages import NAMES
from qsample.audio.refusals import using_the_temporary_folder
from qsample.audio.transcript import FORMATS, Transcript
from qsample.bundle.speech import TRANSCRIBE, TRANSLATE
from qsample.errors import ParameterError, QsampleError
from qsample.params import SPEECH_NAMES, SamplingParams, unknown_name, updated
from qsample.runtime.dictation import Dictation, Settings
from qsample.runtime.runner import Runner
from qsample.server import body
from qsample.server.endpoint import Endpoints
from qsample.server.errors import ApiError
from qsample.server.limits import MAX_AUDIO_SECONDS, Limits
from qsample.server.metrics import Metrics
from qsample.server.requests import check_model

ENDPOINTS = {"/v1/audio/transcriptions": TRANSCRIBE, "/v1/audio/translations": TRANSLATE}
_FIELDS = ("file", "model", "language", "prompt", "track", "response_format", *SPEECH_NAMES)
_FORMATS = ("json", "text", "srt", "verbose_json", "vtt")
# OpenAI's other fields, with the values of each that change nothing.
_NEUTRAL = {
    "stream": ("false",),
    "timestamp_granularities": ("segment",),
    "chunking_strategy": ("auto",),
    "include": (),
}


class Transcription(Endpoints):
    paths = ENDPOINTS

    def __init__(self, runner: Runner, name: str, limits: Limits, metrics: Metrics) -> None:
        super().__init__(runner, name, limits, metrics)
        self._threads, self._admitted = ThreadPoolExecutor(runner.slots), 0

    async def _answer(self, http: Request, send: Send, endpoint: str) -> int:
        if self._admitted >= self._runner.slots + self._limits.max_queue:
            raise ApiError(429, "the queue is full", code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._admitted += 1
        try:
            response = await self._transcribe(http, ENDPOINTS[endpoint])
            await response(http.scope, http.receive, send)
        except QsampleError as error:  # the caller's own mistakes have become ApiErrors by now
            raise ApiError(500, str(error)) from None
        finally:
            self._admitted -= 1
        return 200

    async def _transcribe(self, http: Request, task: str) -> Response:
        form = await _read_form(http, self._limits.max_body_bytes)
        try:
            upload, fields = form.get("file"), _fields(form)
            check_model(fields.pop("model", None), self._name)
            if not isinstance(upload, UploadFile):
                raise ApiError(400, "file must be given, as an upload", "file")
            if (shape := fields.pop("response_format", "json")) not in _FORMATS:
                raise ApiError(400, f"response_format must be one of {', '.join(_FORMATS)}", "response_format")
            return _response(await self._run(http, upload, fields, task), shape, task)
        finally:
            await form.close()

    async def _run(self, http: Request, upload: UploadFile, fields: dict[str, str], task: str) -> Transcript:
        gone = asyncio.ensure_future(http.receive())  # after the body, only a disconnect can come
        try:
            dictation = await asyncio.to_thread(Dictation, self._runner, _settings(fields, task))
            gone.add_done_callback(lambda _: dictation.cancel())
            return await asyncio.wrap_future(self._threads.submit(_run_dictation, dictation, upload))
        except ParameterError as error:
            if error.field == "audio":
                raise ApiError(400, f"file {upload.filename!r:.100}: {error}", "file", error.code) from None
            raise ApiError(400, str(error), error.field) from None
        finally:
            gone.cancel()


def _run_dictation(dictation: Dictation, upload: UploadFile) -> Transcript:
    try:
        return dictation.run(upload.file)
    except CancelledError:  # asyncio would take it for the cancellation of the request's own task
        raise ClientDisconnect from None


async def _read_form(http: Request, limit: int) -> FormData:
    # A web page can post a form to any address without asking, but its browser then says where it is from.
    if "origin" in http.headers:
        raise ApiError(403, "web pages cannot use this server")
    body.check_type(http, "multipart/form-data")
    try:
        with using_the_temporary_folder():  # a large upload is spooled to a file there
            return await MultiPartParser(http.headers, body.chunks(http, limit), max_files=1, max_fields=64).parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, f"the body is not a valid form: {error}") from None


def _fields(form: FormData) -> dict[str, str]:
    fields = {}
    for key, value in form.multi_items():
        name = key.removesuffix("[]")[:60]
        if name == "file" or value == "" or (isinstance(value, str) and value.lower() in _NEUTRAL.get(name, ())):
            continue
        if name in _NEUTRAL:
            raise ApiError(400, f"{name} {value!r:.40} is not supported", name, "unsupported_parameter")
        if name not in _FIELDS or not isinstance(value, str):
            raise ApiError(400, unknown_name(name, _FIELDS, "field"), name, "unknown_parameter")
        fields[name] = value
    return fields


def _settings(fields: dict[str, str], task: str) -> Settings:
    language, prompt = fields.pop("language", None), fields.pop("prompt", None)
    values: dict[str, Any] = {}
    for name, text in fields.items():
        try:
            values[name] = json.loads(text)
        except (ValueError, RecursionError):
            raise ApiError(400, f"{name} must be a number, got {text!r:.40}", name) from None
    if values.get("temperature") == 0:  # at OpenAI, 0 means a temperature that rises when a window needs it
        del values["temperature"]
    track = values.pop("track", None)
    params = updated(SamplingParams(), values)
    return Settings(params, language, task, prompt=prompt, track=track, max_seconds=MAX_AUDIO_SECONDS)


def _response(transcript: Transcript, shape: str, task: str) -> Response:
    if shape in ("text", "srt", "vtt"):
        return Response(FORMATS[shape](transcript), media_type="text/plain")
    content: dict[str, Any] = {"text": transcript.text}
    if task == TRANSCRIBE:
        content["usage"] = {"type": "duration", "seconds": round(transcript.duration, 2)}
    if shape == "verbose_json":
        segments = [{"id": index, **asdict(each)} for index, each in enumerate(transcript.segments)]
        for segment in segments:
            segment["tokens"] = segment.pop("token_ids")
        code = "en" if task == TRANSLATE else transcript.language or ""
        language = NAMES.get(code, code)
        content |= {"task": task, "language": language, "duration": transcript.duration, "segments": segments}
    return Response(json.dumps(content), media_type="application/json")
