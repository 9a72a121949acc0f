"""From the arguments of `transcribe` to a checked job. No audio is decoded yet, and no weight is read."""

import dataclasses
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...configs.models import AudioEncoderConfig
from ...configs.options import START_TOKENS
from ...configs.search import Search
from ...configs.speech import FRAME_STEP, TimestampRules, Transcription
from ...decoding.settings import UNLIMITED
from ...layers.models.whole import EncoderDecoder
from ..errors import about_input
from ..models.stacks import as_model
from ..pipeline import Pipeline
from ..text.joins import text_after
from .audio import is_path
from .prefixes import MOST_MARKERS, SpecialTokens
from .recording import Shared, Wanted
from .searches import Searches

_NUM_BEAMS = 5
_OF_EACH_INPUT = ("language", "task", "prompt")
# The names under which transformers and OpenAI's library take these options.
_OUR_NAMES = {
    "return_timestamps": "timestamps",
    "initial_prompt": "prompt",
    "prompt_ids": "prompt",
    "beam_size": "num_beams",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechJob:
    """A call's recordings, and how to search them. `config` is the first one's search."""

    pipeline: Pipeline
    wanted: list[Wanted]
    shared: Shared
    searches: Searches
    config: Search


def reads_audio(model: Any) -> bool:
    """Whether a model can transcribe."""
    return isinstance(model, EncoderDecoder) and isinstance(model.config.encoder, AudioEncoderConfig)


def as_recordings(audio: Any) -> list[Any]:
    """A lone path or array becomes a batch of one. An array is never split, since its rows might be channels."""
    is_array = hasattr(audio, "__array__") and getattr(getattr(audio, "dtype", None), "kind", "f") not in "OU"
    is_lone = is_array or is_path(audio) or isinstance(audio, bytes | Mapping | io.IOBase)
    return [audio] if is_lone or not isinstance(audio, Iterable) else list(audio)


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must be one for all, or a list with one for each of the {count} inputs")
    return list(value)


def _refuse_foreign_options(pipeline: Pipeline) -> None:
    call = pipeline.call
    for theirs in _OUR_NAMES.keys() & call.options.keys():
        raise ValueError(f"there is no option {theirs!r}; use {_OUR_NAMES[theirs]}")
    given = {**vars(call.text), "truncate": call.truncate, **call.options}
    for name in (
        "truncate",
        "tools",
        "chat_template_kwargs",
        "add_special_tokens",
        "forced_decoder_ids",
        *START_TOKENS,
    ):
        if given.get(name) not in (None, False):
            raise ValueError(f"{name} has no effect on transcribing")
    if given["skip_special_tokens"] is False:
        raise ValueError("a transcript's text has no special tokens; its windows' results hold all the ids")


def _settings(options: Mapping[str, Any], configs: Sequence[Search]) -> Transcription:
    given = {name: options[name] for name in Transcription.field_names() if name in options}
    if "retry_temperatures" in given and given["retry_temperatures"] is None:
        given["retry_temperatures"] = ()
    settings = Transcription(**given)
    if all(config.constraint is None for config in configs):
        return settings
    if settings.timestamps:
        raise ValueError("a constraint allows no timestamps among its text; leave out timestamps=True")
    return settings.override(timestamps=False)


def _search_pipeline(pipeline: Pipeline, special: SpecialTokens) -> Pipeline:
    """The pipeline with the search's options alone, and with the defaults of transcribing."""
    own = (*Transcription.field_names(), *_OF_EACH_INPUT)
    options = {name: value for name, value in pipeline.call.options.items() if name not in own}
    defaults = {"eos_token_id": special.eos, **pipeline.defaults, "forced_decoder_ids": None}
    if defaults.get("num_beams") in (None, 1):
        defaults["num_beams"] = _NUM_BEAMS
    return dataclasses.replace(pipeline, defaults=defaults, call=dataclasses.replace(pipeline.call, options=options))


def _wanted(pipeline: Pipeline, recordings: Sequence[Any], shared: Shared) -> list[Wanted]:
    special = shared.special
    vocabulary = pipeline.tokenizer.vocabulary
    assert vocabulary is not None
    stored = {name: value for name, value in pipeline.defaults.items() if value is not None}
    given = special.forced(stored.get("forced_decoder_ids")) | stored | dict(pipeline.call.options)
    columns = [_for_each(name, given.get(name), len(recordings)) for name in _OF_EACH_INPUT]
    wanted = []
    for index, (audio, language, task, prompt) in enumerate(zip(recordings, *columns, strict=True)):
        with about_input(index, "the prompt"):
            ids = special.prompt(vocabulary, prompt, shared.most_earlier)
        name = os.fspath(audio) if is_path(audio) else f"input {index}"
        wanted.append(
            Wanted(audio=audio, name=name, language=special.language(language), task=special.task(task), prompt=ids)
        )
    return wanted


def prepare(pipeline: Pipeline, model: Any, recordings: Sequence[Any]) -> SpeechJob:
    """Checks a call. The pipeline's options hold those of transcribing beside the search's."""
    if not reads_audio(model):
        raise ValueError(
            "this model does not read audio; transcribing needs a Whisper model, such as openai/whisper-base"
        )
    vocabulary = pipeline.tokenizer.vocabulary
    if vocabulary is None:
        raise ValueError("transcribing needs the model's tokenizer")
    _refuse_foreign_options(pipeline)
    spec = as_model(model.decoder).spec
    special = SpecialTokens.of(vocabulary, spec.vocab_size, pipeline.defaults.get("is_multilingual"))
    searching = _search_pipeline(pipeline, special)
    configs = searching.configs(spec, len(recordings) or 1)
    settings = _settings(pipeline.call.options, configs)
    if settings.timestamps is not False:
        rules = TimestampRules(
            no_timestamps_token_id=special.no_timestamps,
            eos_token_id=special.eos,
            max_initial_timestamp_index=pipeline.defaults.get("max_initial_timestamp_index", 50),
        )
        timed = {config: config.override(processors=(rules, *config.processors)) for config in set(configs)}
        configs = [timed[config] for config in configs]
    # As in training, half the positions are kept for a window's own tokens.
    positions = min(spec.max_positions or 448, *(config.max_length or UNLIMITED for config in configs))

    def text_of(tokens: list[int]) -> str:
        text_tokens = [token for token in tokens if token < special.eos]
        return text_after(vocabulary, [], text_tokens, skip_special=True, clean_up=False)

    shared = Shared(
        settings=settings,
        special=special,
        window=model.config.encoder.max_frames * FRAME_STEP,
        most_earlier=max(positions // 2 - 1, 1),
        text_of=text_of,
    )
    if shared.most_earlier + MOST_MARKERS > positions:
        raise ValueError(f"{positions} positions leave no room for text after Whisper's prefix; pass max_new_tokens")
    return SpeechJob(
        pipeline=searching,
        wanted=_wanted(pipeline, recordings, shared),
        shared=shared,
        searches=Searches(searching, spec, configs, settings.retry_temperatures, shared.most_earlier + MOST_MARKERS),
        config=configs[0],
    )
