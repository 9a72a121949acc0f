import numpy as np
import pytest

import decodax


def test_rows_are_padded_on_the_right_and_keep_their_lengths():
    prefix, lengths = decodax.pad_prefixes([[0, 0], np.array([7, 8, 9]), []], pad_id=4)
    assert (prefix.tolist(), lengths.tolist()) == ([[0, 0, 4], [7, 8, 9], [4, 4, 4]], [2, 3, 0])


@pytest.mark.parametrize("row", [[0.5], [-1], [True], [2**31], "text", [[1]], [1, 2, 3]])
def test_a_row_that_is_not_ids_or_does_not_fit_is_named(row):
    with pytest.raises(ValueError, match="input 1"):
        decodax.pad_prefixes([[1], row], width=2)
