"""Settings of the strategies that draw their tokens at random."""

import dataclasses

from .search import Search, as_tuple
from .serialization import register


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling(Search):
    """Draws each token. After the processors come the temperature and then the filters, in the order below.

    Attributes:
        num_return_sequences: Independent samples of each input; unset is 1.
        temperature: Divides the scores; unset is 1, and 0 is greedy.
        top_k: Keeps this many tokens, and any that tie with the last. 0 keeps all.
        top_p: Keeps the fewest top tokens whose probabilities reach this sum.
        min_p: Keeps tokens with at least this share of the top token's probability.
    """

    num_return_sequences: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "num_return_sequences")
        self._at_least(0, "temperature", "top_k", "top_p", "min_p")
        self._at_most(1, "top_p", "min_p")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class EntropySampling(Sampling):
    """Chooses how to sample at each step from the model's uncertainty, starting from `Sampling`'s settings.

    The thresholds are in bits and bits squared. `decodax.calibrate_entropy` sets them for a model.

    Attributes:
        clarify_token_id: Is inserted at high entropy and low varentropy. None leaves that branch out.
        entropy_gain: How far the branches move the temperature and the filters, from 0 to 1.
    """

    low_entropy: float = 1.0
    high_entropy: float = 5.0
    low_varentropy: float = 3.0
    high_varentropy: float = 10.0
    clarify_token_id: int | None = None
    entropy_gain: float = 0.5

    may_draft = False

    def validate(self) -> None:
        super().validate()
        self._at_least(0, "low_entropy", "low_varentropy", "entropy_gain")
        self._at_most(1, "entropy_gain")
        for name in ("entropy", "varentropy"):
            low = getattr(self, f"low_{name}")
            high = getattr(self, f"high_{name}")
            if low > high:
                raise ValueError(f"low_{name}={low} exceeds high_{name}={high}")

    def _token_ids(self) -> dict[str, tuple[int, ...]]:
        return super()._token_ids() | {"clarify_token_id": as_tuple(self.clarify_token_id)}
