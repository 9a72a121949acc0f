"""Random masks, each beside its definition on a query's and a key's position."""

from hypothesis import strategies as st

import decodax


def same_parity(query, key):
    return (query.position - key.position) % 2 == 0


def _combined(simple):
    def both(a, b):
        return a[0] & b[0], lambda q, k: a[1](q, k) and b[1](q, k)

    def either(a, b):
        return a[0] | b[0], lambda q, k: a[1](q, k) or b[1](q, k)

    return st.recursive(
        simple, lambda inner: st.builds(both, inner, inner) | st.builds(either, inner, inner), max_leaves=3
    )


_sizes = st.integers(1, 7)
_causal = st.one_of(
    _sizes.map(lambda n: (decodax.SlidingWindow(size=n), lambda q, k: q - n < k <= q)),
    _sizes.map(lambda n: (decodax.Chunked(size=n), lambda q, k: k <= q and k // n == q // n)),
    _sizes.map(
        lambda n: (
            decodax.MaskFunction(function=same_parity, max_lookback=n, max_lookahead=0),
            lambda q, k: q - n <= k <= q and q % 2 == k % 2,
        )
    ),
    st.just((decodax.Causal(), lambda q, k: k <= q)),
)
_looking_ahead = st.one_of(
    _sizes.map(lambda n: (decodax.BidirectionalWindow(size=n), lambda q, k: abs(q - k) < n)),
    _sizes.map(lambda n: (decodax.PrefixLM(length=n), lambda q, k: k <= q or k < n)),
    st.just((decodax.Bidirectional(), lambda q, k: True)),
    st.just((decodax.MaskFunction(function=same_parity), lambda q, k: q % 2 == k % 2)),
)
causal_mask = _combined(_causal)
any_mask = _combined(_causal | _looking_ahead)
