import numpy as np
import pytest
import speech
import transformers

import decodax


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("length", [1, 16_001, 479_700, 480_000])
def test_the_features_are_those_of_transformers(bins, length):
    samples = speech.babble(30)[-length:] + speech.hiss(30, 1e-3)[:length]
    extractor = transformers.WhisperFeatureExtractor(feature_size=bins)
    [expected] = extractor._np_extract_fbank_features(np.pad(samples, (0, 480_000 - length))[None], "cpu")
    np.testing.assert_allclose(decodax.log_mel(samples, bins), expected.T, atol=2e-6)


def test_more_than_a_window_is_refused():
    with pytest.raises(ValueError, match="lasts 31 s, and a window 30 s"):
        decodax.log_mel(speech.hiss(31))
