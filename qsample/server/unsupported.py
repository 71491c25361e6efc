"""What OpenAI's API has and this server refuses, each with its reason. docs/guide/server.md lists them all."""

from enum import StrEnum
from typing import NamedTuple


class Reason(StrEnum):
    MEDIA = "the model writes only text, and reads no audio, video or files"
    IMAGE = "an image must be a data URL in a user's message, and the server fetches no address"
    HOSTED_TOOL = "the server runs no tools of its own"
    BUILT_IN_TOOL = "only OpenAI's models know this tool, so describe yours as a function"
    STORED = "the server stores nothing, so send the whole conversation and wait for the reply"
    COMPACTION = "the server neither writes nor reads compacted conversations, but truncation can drop old items"
    MODERATION = "the server has no moderation model"
    REPLACED = "tools, tool_choice and tool_calls have replaced it"
    TOOL_UPDATE = "the model sees one list of tools, so give that list as tools"
    REASONING_MODE = "the model has no special modes of reasoning"
    NO_REASONING = "this model does not reason"
    PREWARM = "only a request that generates fills the cache, so ask for one token"
    SUFFIX = "the server only continues a prompt"
    BEAMS = "num_beams asks for beam search, and n for several choices"
    STOP_STRING = "a reply never includes its stop string"
    OTHER_ROUTE = "it belongs to another route"

    def refusing(self, name: str) -> str:
        return f"{name} is not supported: {self}"


class Refused(NamedTuple):
    """A field that is refused, unless its value is one that changes nothing."""

    reason: Reason
    neutral: tuple[object, ...] = ()


REQUEST_FIELDS = {
    "audio": Refused(Reason.MEDIA),
    "modalities": Refused(Reason.MEDIA, (["text"], [])),
    "web_search_options": Refused(Reason.HOSTED_TOOL),
    "previous_response_id": Refused(Reason.STORED),
    "conversation": Refused(Reason.STORED),
    "background": Refused(Reason.STORED, (False,)),
    "context_management": Refused(Reason.COMPACTION, ([],)),
    "moderation": Refused(Reason.MODERATION),
    "functions": Refused(Reason.REPLACED, ([],)),
    "function_call": Refused(Reason.REPLACED, ("none", "auto")),
    "suffix": Refused(Reason.SUFFIX, ("",)),
    "use_beam_search": Refused(Reason.BEAMS, (False,)),
    "include_stop_str_in_output": Refused(Reason.STOP_STRING, (False,)),
    # These are refused only by the routes that do not declare them.
    "echo": Refused(Reason.OTHER_ROUTE, (False,)),
    "tools": Refused(Reason.OTHER_ROUTE, ([],)),
    "tool_choice": Refused(Reason.OTHER_ROUTE, ("none", "auto")),
    "reasoning_effort": Refused(Reason.OTHER_ROUTE, ("none",)),
    "truncation": Refused(Reason.OTHER_ROUTE, ("disabled",)),
}
RESPONSES_FIELDS = REQUEST_FIELDS | {"prompt": Refused(Reason.STORED)}
MESSAGE_FIELDS = {"audio": Refused(Reason.MEDIA), "function_call": Refused(Reason.REPLACED)}
REASONING_FIELDS = {
    "mode": Refused(Reason.REASONING_MODE, ("standard",)),
    "experimental": Refused(Reason.REASONING_MODE, ({},)),
}
CACHE_FIELDS = {"prewarm": Refused(Reason.PREWARM, (False,))}
UPDATE_FIELDS = {"tools": Refused(Reason.TOOL_UPDATE, ({},))}
TOOL_FIELDS = {
    "allowed_callers": Refused(Reason.HOSTED_TOOL, (["direct"], ["direct", "programmatic"], ["programmatic", "direct"]))
}

# The values of `type` in content parts, tools, tool choices and input items.
_TYPES_BY_REASON = {
    Reason.MEDIA: """
        input_audio file input_file input_video_reference
        video_read video_read_call video_read_call_output video_metadata_call video_metadata_call_output
    """,
    Reason.IMAGE: "image_url input_image",
    Reason.HOSTED_TOOL: """
        web_search web_search_2025_08_26 web_search_preview web_search_preview_2025_03_11 web_search_call
        file_search file_search_call code_interpreter code_interpreter_call image_generation image_generation_call
        mcp mcp_list_tools mcp_approval_request mcp_approval_response mcp_call
        programmatic_tool_calling program program_output clock clock_call clock_call_output current_time_reminder
    """,
    Reason.BUILT_IN_TOOL: """
        computer computer_use computer_use_preview computer_call computer_call_output
        shell shell_call shell_call_output local_shell local_shell_call local_shell_call_output
        apply_patch apply_patch_call apply_patch_call_output tool_search tool_search_call tool_search_output
    """,
    Reason.STORED: "item_reference",
    Reason.COMPACTION: "compaction compaction_trigger",
    Reason.REASONING_MODE: "reasoning_deadline",
}
TYPES = {name: reason for reason, names in _TYPES_BY_REASON.items() for name in names.split()}
