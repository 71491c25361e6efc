"""Limits that several layers share."""

TOP_LOGPROBS = 20
MAX_LIST = 1024  # most entries in logit_bias, and in stop_token_ids
MAX_CHARACTERS = 1 << 24  # most characters in a prompt, whatever the context
MAX_REPEAT = 256  # the largest dry_allowed_length, and the most tokens past that which DRY counts
MAX_VOCAB = 1 << 22
MAX_POSITION = 1 << 24  # integers above this are inexact on OpenVINO
MAX_ADAPTERS = 256  # of one open model
MAX_LORA_RANK = 512  # of one module of an adapter
