"""Sets the entropy sampler's thresholds from a model's own uncertainty."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...configs.sampling import EntropySampling, Sampling
from ..generator import Generator


def calibrate_entropy(
    generator: Generator,
    prompts: Iterable[Any],
    config: EntropySampling | None = None,
    *,
    quantiles: tuple[float, float] = (0.3, 0.7),
    seed: int = 0,
    **options: Any,
) -> EntropySampling:
    """`config`, with its low and high thresholds at these quantiles of the steps of plain sampling.

    The samples are drawn from `prompts` under the config's other settings, and `options`, which go to `generate`.
    """
    if not 0 <= quantiles[0] <= quantiles[1] <= 1:
        raise ValueError(f"quantiles must be a low and a high one, from 0 to 1, got {quantiles}")
    config = config or EntropySampling()
    unset = config.unset_fields()
    plain = Sampling(**{name: getattr(config, name) for name in Sampling.field_names() if name not in unset})
    results = generator.generate(prompts, plain, seed=seed, output_metrics=True, **options)
    measured = [result.metrics for ranked in results for result in ranked if result.tokens]
    if not measured:
        raise ValueError("the prompts gave no tokens to measure")
    for name in ("entropy", "varentropy"):
        low, high = np.quantile(np.concatenate([getattr(metrics, name) for metrics in measured]), quantiles)
        config = config.override({f"low_{name}": low, f"high_{name}": high})
    return config
