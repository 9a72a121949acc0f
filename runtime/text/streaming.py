"""One input's text, piece by piece as it is decoded."""

from collections.abc import Iterator

import tokenizers

from ...decoding.plan import Plan
from ..engine.devices import Replica, outside_mesh
from ..engine.prefill import prefilled
from ..engine.shapes import Request, groups
from ..engine.slots import Slots
from ..results import Result, results_of, text_of


class TextStream(Iterator[str]):
    """Pieces that join into the best result's text. After the last, `results` holds what `generate` would give."""

    def __init__(self, replica: Replica, tokenizer: tokenizers.Tokenizer, plan: Plan, request: Request) -> None:
        [(shape, _)] = groups(replica.model.config.decoder, plan, [request], slots=1, lanes=1)
        waiting = prefilled(replica, plan.steps, shape, [request])
        self._slots = Slots(replica, plan, 1, next(waiting), waiting)
        self._tokenizer, self._request, self._sent = tokenizer, request, 0
        self.results: list[Result] = []

    @outside_mesh
    def _text(self) -> str:
        if finished := self._slots.advance(once=True):
            self.results = results_of(finished[0][1], self._request, self._tokenizer)
            return self.results[0].text or ""
        # The first bytes of a character decode as U+FFFD.
        return (text_of(self._slots.agreed(0), self._tokenizer) or "").rstrip("\ufffd")

    def __next__(self) -> str:
        while not self.results:
            if piece := self._text()[self._sent :]:
                self._sent += len(piece)
                return piece
        raise StopIteration
