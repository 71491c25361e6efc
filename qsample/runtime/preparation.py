"""Turn a prompt and its parameters into jobs. This runs on the caller's thread, and all of its work is bounded."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from qsample.bundle import TOKENIZER, Bundle
from qsample.bundle.earlier_formats import own_formats
from qsample.bundle.manifest import Generation
from qsample.errors import ParameterError, QsampleError
from qsample.params import SamplingParams, grammar_field
from qsample.runtime.bans import Bans
from qsample.runtime.beams import Search
from qsample.runtime.breakers import Breakers, Word, words_of
from qsample.runtime.callers import Caller
from qsample.runtime.constraints import Constraints, Followers
from qsample.runtime.images import placed
from qsample.runtime.request import Request, check_ids, check_room, make_requests
from qsample.runtime.worker import Job
from qsample.store import recipe as recipes
from qsample.text.budget import Budget
from qsample.text.chat import Chat, ChatOptions
from qsample.text.conventions import Candidates
from qsample.text.grammar import Compiler, Grammar
from qsample.text.grammar_source import GrammarError
from qsample.text.markup import BLANKS, Markers
from qsample.text.output import Output, Readers
from qsample.text.reply import Reader
from qsample.text.spelling import Spelling
from qsample.text.thoughts import Thoughts
from qsample.text.tokenizer import Tokenizer
from qsample.text.turn import ChatPrompt, Turn

Prompt = str | Sequence[int]
_END_OF_A_PROMPT = 64  # the tokens in which to look for the mark that opens the reasoning


class Preparation:
    def __init__(self, bundle: Bundle, chat_template: str | None = None) -> None:
        """`chat_template` is the source of one that replaces the bundle's."""
        self.bundle, self.manifest = bundle, bundle.manifest
        self._template = chat_template
        self.tokenizer = Tokenizer(bundle) if TOKENIZER in self.manifest.files else None
        self._cached_bans = lru_cache(8)(self._make_bans)  # the prompts of one call usually share their bans
        self._cached_breakers = lru_cache(8)(self._make_breakers)

    def needs_tokenizer(self, field: str | None = None) -> Tokenizer:
        if self.tokenizer is None:
            raise ParameterError(
                "this model came without a tokenizer, so it takes and gives token ids only", field=field
            )
        return self.tokenizer

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.bundle, self.needs_tokenizer("messages"), _formats(self.manifest.generation), self._template)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.needs_tokenizer(), self.manifest.vocab_size, self.manifest.generation.eos_token_ids)

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler(self.spelling, self.manifest.generation.eos_token_ids)

    def encode_record(self, value: Any, as_message: bool, template_kwargs: Any = None) -> list[int]:
        """The token ids of one record of a prompt file, which may be text, token ids or messages."""
        if isinstance(value, str) and as_message:
            value = [{"role": "user", "content": value}]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            prompt = self.chat.encode(value, ChatOptions(chat_template_kwargs=template_kwargs))
            return prompt.with_ids(self.encode(prompt))
        return self.encode(value)

    def tokenized(self, prompt: Prompt) -> Sequence[int]:
        """The token ids of a prompt, not yet checked against the vocabulary or the context."""
        if not isinstance(prompt, str):
            return prompt
        tokenizer = self.needs_tokenizer("prompt")
        tokenizer.check_length(len(prompt), "prompt")
        return tokenizer.encode(prompt)

    def encode(self, prompt: Prompt) -> list[int]:
        ids = self.tokenized(prompt)
        if isinstance(ids, Sequence):
            check_room(len(ids), self.manifest.max_context)  # before each id is looked at
        return check_ids("the prompt", ids, self.manifest.vocab_size, field="prompt")

    def jobs(self, prompt: Prompt, params: Any, slots: int, caller: Caller | None = None) -> list[Job]:
        """The `n` jobs for one prompt. Those with a bad grammar have already failed, and will take no slot."""
        ids = self.encode(prompt) or self._beginning()
        requests = make_requests(ids, SamplingParams() if params is None else params, self.manifest)
        words = words_of(requests[0].params, self.tokenizer is not None)
        breakers = self._cached_breakers(words) if words else None
        dry_start = breakers.latest_end(ids, 0) if breakers and breakers.spans_tokens else 0
        images = placed(prompt.pictures if isinstance(prompt, ChatPrompt) else (), ids, self.manifest.vision)
        for request in requests:
            request.images = images
            request.breakers, request.dry_start, request.searched = breakers, dry_start, len(ids)
            request.caller = caller or request.caller
            request.conversation = prompt.conversation if isinstance(prompt, ChatPrompt) else ()
        params = requests[0].params
        if params.stop:
            self.needs_tokenizer("stop")
        if params.num_beams > slots:
            raise ParameterError(f"num_beams ({params.num_beams}) must not exceed slots ({slots})", field="num_beams")
        bans, (turn, grammar, of_text) = self._bans(params), self._grammars(requests, _turn_for(prompt, params))
        budget = self._budget(params, turn, ids)
        search = Search(requests, bans) if params.num_beams > 1 else None
        jobs = [Job(request, None, search=search) for request in requests]
        if search is None and (bans or grammar or budget):
            for request in requests:
                followers = Followers(grammar, budget)
                request.constraints = Constraints(bans, followers, len(ids), request.stop_ids, params.min_tokens or 0)
        if self.tokenizer is not None:
            continues = turn.continues if turn else not self.tokenizer.special_ids.issuperset(ids)
            for job in jobs:
                job.text = Output(self.tokenizer, job.request, continues, self._readers(turn, job.request, grammar))
                if grammar is not None:
                    job.text.hold_to(of_text, self.spelling)
        return jobs

    def _readers(self, turn: Turn | None, request: Request, grammar: Grammar | None) -> Readers | None:
        if turn is None or turn.is_one_text or not (turn.tools or turn.reasoning):
            return None
        markers, reader = Markers(turn.markers(self.needs_tokenizer().special)), None
        if turn.tools and grammar:
            key = (request.seed, hash(tuple(request.tokens)))
            reader = Reader(turn, markers, grammar.kinds, key, is_document=request.params.json_schema is not None)
        return Readers(markers, Thoughts(turn, markers) if turn.reasoning else None, reader)

    def _budget(self, params: SamplingParams, turn: Turn | None, ids: list[int]) -> Budget | None:
        if params.thinking_token_budget is None:
            return None
        tokenizer = self.needs_tokenizer("thinking_token_budget")
        if turn is None:  # its reasoning stays in the text, and is closed all the same
            end = tokenizer.decode(ids[-_END_OF_A_PROMPT:], skip_special_tokens=False)
            turn = Turn() if grammar_field(params) else Turn().after(end, self.chat.reasoning)
        return Budget(params.thinking_token_budget, turn, self.spelling) if turn.reasoning else None

    def _beginning(self) -> list[int]:
        if self.manifest.generation.bos_token_id is None:
            raise ParameterError("the prompt is empty, and this model has no BOS token to start from", field="prompt")
        return [self.manifest.generation.bos_token_id]

    def _grammars(
        self, requests: list[Request], turn: Turn | None
    ) -> tuple[Turn | None, Grammar | None, Grammar | None]:
        """The turn as the grammar leaves it, the grammar of the whole output, and the grammar of its text alone."""
        params = requests[0].params
        field = grammar_field(params)
        try:
            of_text = None if field is None else self.compiler.start(params)
            if turn and turn.reasoning and of_text:
                turn = _beside(turn, of_text, is_document=field == "json_schema")
            # A model that writes headers would imitate an earlier call, even when it is shown no tools.
            had_calls = turn and turn.has_headers and turn.tool_format.at_start and not params.ignore_eos
            has_more = turn and (turn.tools or (turn.reasoning and of_text) or had_calls)
            return turn, self.compiler.start_reply(turn, params) if turn and has_more else of_text, of_text
        except GrammarError as error:
            for request in requests:
                request.fail(error)
            return None, None, None
        except QsampleError as error:
            error.field = field or "tools"
            raise

    def _make_breakers(self, words: Sequence[Word]) -> Breakers:
        return Breakers(words, None if self.tokenizer is None else self.spelling, self.manifest.vocab_size)

    def _bans(self, params: SamplingParams) -> Bans | None:
        key = (params.suppress_tokens or (), params.bad_words or (), params.no_repeat_ngram_size or 0)
        return self._cached_bans(*key) if any(key) else None

    def _make_bans(self, suppressed: Sequence[int], words: Sequence[Word], ngram: int) -> Bans:
        vocab_size = self.manifest.vocab_size
        sequences = [check_ids("bad_words", word, vocab_size) for word in words if not isinstance(word, str)]
        # A word has different tokens after a space, so both forms are banned.
        forms = {form for word in words if isinstance(word, str) for form in (word, word.lstrip(), f" {word.lstrip()}")}
        if forms:
            encoded = self.needs_tokenizer("bad_words").encode_each(list(forms), "bad_words")
            sequences += [ids for ids in encoded if ids and max(ids) < vocab_size]
        suppressed = check_ids("suppress_tokens", suppressed, vocab_size)
        return Bans(suppressed, sequences, ngram, self.manifest.generation.eos_token_ids, vocab_size)


def _turn_for(prompt: Prompt, params: SamplingParams) -> Turn | None:
    """The chat turn of a prompt, if it has one."""
    if not isinstance(prompt, ChatPrompt):
        return None
    turn, field = prompt.turn, grammar_field(params)
    if turn.tools is not None:
        conflicts = {"num_beams": params.num_beams > 1, "ignore_eos": params.ignore_eos}
        conflicts[field or ""] = field not in (None, "json_schema")
        for name in (name for name, is_set in conflicts.items() if is_set):
            raise ParameterError(f"{name} cannot be combined with tools", field=name)
        if field and turn.has_bare_calls and not turn.tools.is_required:
            message = "this model's tool calls are bare JSON, which could not be told from a json_schema's document"
            raise ParameterError(f"{message}. Use one of the two at a time.", field=field)
    return turn


def _beside(turn: Turn, of_text: Grammar, is_document: bool) -> Turn:
    """The turn whose text has a grammar. Whatever that grammar can begin with is the text's, and no reasoning."""
    assert turn.reasoning is not None
    is_optional = not (turn.is_reasoning or turn.has_headers)
    if is_optional and (turn.has_reasoned or of_text.can_begin_with(turn.reasoning.opening)):
        return replace(turn, reasoning=None)
    return (
        turn if is_document else replace(turn, gap="".join(each for each in BLANKS if not of_text.can_begin_with(each)))
    )


def _formats(generation: Generation) -> Candidates:
    built_in = [form for recipe in recipes.built_in().values() for form in recipe.tool_formats]
    reasoning = [form for recipe in recipes.built_in().values() for form in recipe.reasoning_formats]
    own, own_reasoning = own_formats(generation, built_in, reasoning)
    return Candidates(own, built_in, own_reasoning, reasoning)
