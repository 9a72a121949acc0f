"""Search settings, under transformers' names. None means unset: `Generator` then takes the checkpoint's value."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal

from .base import Config
from .constraints import Constraint
from .serialization import register

DEFAULT_MAX_NEW_TOKENS = 512
# Their automaton has a table of this many rows by the vocabulary.
MOST_STOP_BYTES = 1024
RULE_FIELDS = {"early_stopping": "transformers", "patience": "ctranslate2"}


def as_tuple[Item](value: Item | tuple[Item, ...] | None) -> tuple[Item, ...]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search(Config):
    """What every strategy shares. Subclass it for a strategy of your own; see `Strategy`.

    Attributes:
        max_new_tokens: Counts EOS. With no `max_length` either, the limit is 512.
        max_length: Like `min_length`, it counts the decoder's prefix too, and yields to its `_new_tokens` twin.
        min_new_tokens: EOS is banned until this many tokens exist.
        pad_token_id: Fills `Hypotheses.tokens` after each one's end (unset: 0). It never marks padding in an input.
        forced_bos_token_id: Follows a prefix of one token.
        forced_eos_token_id: Is the last token when the length limit is reached.
        begin_suppress_tokens: Are banned at the first step that is not forced.
        presence_penalty: Is taken off the score of each token that the row has generated.
        frequency_penalty: Is taken off once for each time.
        logit_bias: `{token id: amount to add}`.
        stop_sequences: Like `stop_strings`, they end a row with the token that completes one.
        constraint: `Choices`, `Regex`, `JsonSchema` or `Phrases`.
        prompt_lookup_num_tokens: Drafts this many tokens a pass from earlier text. It changes only the speed.
        max_matching_ngram_size: The longest match that the drafts follow; unset is 4.
        normalize: Whether a step's scores are turned into log-probs, or summed as they come. Unset is True, but False
            for an `Ensemble`.
        output_metrics: Results hold the uncertainty `Metrics` of each step.
        output_attentions: Results hold each step's attention weights.
        processors: Your own `Processor`s, or configs registered with `build_processor`. They follow ours.
    """

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: tuple[tuple[int, float], ...] | None = None
    no_repeat_ngram_size: int | None = None
    bad_words_ids: tuple[tuple[int, ...], ...] | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | tuple[int, ...] | None = None
    suppress_tokens: tuple[int, ...] | None = None
    begin_suppress_tokens: tuple[int, ...] | None = None
    stop_sequences: tuple[tuple[int, ...], ...] | None = None
    stop_strings: str | tuple[str, ...] | None = None
    constraint: Constraint | None = None
    prompt_lookup_num_tokens: int | None = None
    max_matching_ngram_size: int | None = None
    normalize: bool | None = None
    output_metrics: bool = False
    output_attentions: bool = False
    processors: tuple[Hashable, ...] = ()

    may_draft: ClassVar[bool] = True

    def validate(self) -> None:
        self._at_least(1, "max_new_tokens", "prompt_lookup_num_tokens", "max_matching_ngram_size")
        self._at_most(256, "prompt_lookup_num_tokens", "max_matching_ngram_size")
        if self.max_matching_ngram_size and not self.prompt_lookup_num_tokens:
            raise ValueError("max_matching_ngram_size needs prompt_lookup_num_tokens")
        if self.prompt_lookup_num_tokens and (self.output_metrics or self.output_attentions or not self.may_draft):
            raise ValueError("prompt lookup serves greedy search and plain sampling, without metrics or attentions")
        self._at_least(2, "max_length")
        self._at_least(0, "min_new_tokens", "min_length", "no_repeat_ngram_size")
        self._positive("repetition_penalty")
        for name in ("bad_words_ids", "stop_sequences", "stop_strings"):
            if not all(as_tuple(getattr(self, name))):
                raise ValueError(f"{name} holds an empty entry")
        if (size := len("".join(as_tuple(self.stop_strings)).encode())) > MOST_STOP_BYTES:
            raise ValueError(f"stop_strings has {size} bytes in all, and the limit is {MOST_STOP_BYTES}")
        self.check_ids(None)

    def unset_fields(self) -> list[str]:
        """Those that are None, or that the caller left at our default. A subclass's own default counts as set."""
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith(f"{__package__}."))
        defaults = {field.name: field.default for field in dataclasses.fields(ours)}
        left = {name for name in defaults.keys() - self.named_fields() if getattr(self, name) == defaults[name]}
        return [name for name in self.field_names() if name in left or getattr(self, name) is None]

    def _token_ids(self) -> dict[str, tuple[int, ...]]:
        single = ("eos_token_id", "forced_bos_token_id", "forced_eos_token_id")
        named = {name: as_tuple(getattr(self, name)) for name in (*single, "suppress_tokens", "begin_suppress_tokens")}
        for name in ("bad_words_ids", "stop_sequences"):
            named[name] = tuple(token for word in getattr(self, name) or () for token in word)
        named["constraint"] = self.constraint.token_ids() if self.constraint else ()
        return named | {"logit_bias": tuple(token for token, _ in self.logit_bias or ())}

    def check_ids(self, vocab_size: int | None) -> None:
        """Raises if a token id is negative or, once the vocabulary is known, beyond it."""
        for name, ids in self._token_ids().items():
            for token in ids:
                if token < 0 or (vocab_size is not None and token >= vocab_size):
                    known = f" of {vocab_size}" if vocab_size else ""
                    raise ValueError(f"{name} holds {token}, which is outside the vocabulary{known}")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Greedy(Search):
    """Takes the best token at each step."""


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class BeamSearch(Search):
    """Keeps the `num_beams` best sequences at each step.

    Attributes:
        num_beams: If you leave it out, the checkpoint's number holds, provided that is 2 or more.
        num_return_sequences: Unset is 1.
        length_penalty: The exponent α; unset is 1.
        length_penalty_form: A score is the summed log-probs over n**α ("power"), ((5 + n) / 6)**α ("gnmt"), or
            `function(n, α)`, which takes arrays and is positive and monotonic in n.
        rule: Whose beam search this reproduces.
        early_stopping: For transformers' rule. Once `num_beams` sequences are finished, True stops; False (and unset)
            stops when the best live beam would lose at its present length; "never", when it would lose at any.
        patience: For CTranslate2's rule, which stops once `num_beams * patience` are finished; unset is 1.
        num_beam_groups: The beams search in this many groups, one after the other at each step.
        diversity_penalty: Is taken off a token's log-prob for each beam of an earlier group that has just taken it.
        return_live: Results also hold the beams that were unfinished when the search stopped.
    """

    num_beams: int = 4
    num_return_sequences: int | None = None
    length_penalty: float | None = None
    length_penalty_form: Literal["power", "gnmt"] | Callable[[Any, Any], Any] = "power"
    rule: Literal["transformers", "axlearn", "ctranslate2"] = "transformers"
    early_stopping: bool | Literal["never"] | None = None
    patience: float | None = None
    num_beam_groups: int | None = None
    diversity_penalty: float | None = None
    return_live: bool = False

    may_draft = False

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "num_beams", "num_return_sequences", "num_beam_groups")
        self._at_least(0, "diversity_penalty")
        self._positive("patience")
        self._at_most(1000, "patience")
        if (self.num_return_sequences or 1) > self.num_beams:
            raise ValueError(f"num_return_sequences={self.num_return_sequences} exceeds num_beams={self.num_beams}")
        for name, rule in RULE_FIELDS.items():
            if getattr(self, name) is not None and self.rule != rule:
                raise ValueError(f"{name} belongs to rule={rule!r}, and the rule is {self.rule!r}")
        if self.num_beams % (groups := self.num_beam_groups or 1):
            raise ValueError(f"num_beams={self.num_beams} must be a multiple of num_beam_groups={groups}")
        if bool(self.diversity_penalty) != (groups > 1):
            raise ValueError("diverse search needs both num_beam_groups of 2 or more and a diversity_penalty above 0")
