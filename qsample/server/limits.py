"""What one caller may ask of the server."""

from dataclasses import dataclass

MAX_NESTING = 64  # arrays and objects inside one another, the body included
MAX_CHOICES = 128  # prompts times n, in one request
MAX_MEDIA_BYTES = 25 << 20  # the default limit on a body for a model that takes audio or images
MAX_AUDIO_SECONDS = 2 * 3600
HEAD_SECONDS = 10  # how long a caller may take to send a request's line and headers
PATIENCE = 60  # seconds that a caller may take to send its body, or leave its reply unread


@dataclass(frozen=True)
class Limits:
    max_queue: int = 256
    max_body_bytes: int = 1 << 20
    share_prefixes: bool = False  # whether callers reuse any part of each other's prompts
