"""Where buckets end.

Edges are the paper's b_1 < ... < b_k = 1 (Appendix C). Buckets are closed on the right.
"""

import numpy as np

# `g / 255` and `g * (1 / 255)` differ in float32 and must encode alike, so a value this little
# above an edge counts as on it.
EDGE_TOLERANCE = 1e-6

# Percentiles come from a histogram with this many steps. It is a multiple of 255, so 8-bit and
# 16-bit grey levels each have a bin of their own.
GRID = 65535


def uniform_edges(levels: int, channels: int) -> np.ndarray:
    """Returns [channels, levels] edges at i / levels."""
    return np.tile(np.arange(1, levels + 1) / levels, (channels, 1))


def histogram(values: np.ndarray) -> np.ndarray:
    """Counts [..., channels] values in [0, 1] into [channels, GRID + 1] bins."""
    bins = np.rint(values.reshape(-1, values.shape[-1]) * GRID).astype(np.int32)
    return np.stack([np.bincount(channel, minlength=GRID + 1) for channel in bins.T])


def percentile_edges(counts: np.ndarray, levels: int) -> np.ndarray:
    """Returns [levels] edges that share one channel's histogram as evenly as ties allow.

    Each bucket takes its share of the pixels that are left, so a value that holds 80% of them uses
    one bucket. Buckets stay empty, with an edge at 1, only when distinct values run out.
    """
    distinct = np.flatnonzero(counts)
    cumulative = np.cumsum(counts[distinct])
    edges = np.ones(levels)
    first = 0
    for bucket in range(min(levels, len(distinct)) - 1):
        buckets_left = levels - bucket
        taken = cumulative[first - 1] if first else 0
        goal = taken + (cumulative[-1] - taken) / buckets_left
        last = int(np.abs(cumulative - goal).argmin())
        last = max(first, min(last, len(distinct) - buckets_left))
        edges[bucket] = (distinct[last] + distinct[last + 1]) / (2 * GRID)
        first = last + 1
    return edges


def widest_reach(edges: np.ndarray, epsilon: float) -> int:
    """Returns the most buckets that an interval of radius epsilon touches in any channel."""
    span = 2 * (epsilon + EDGE_TOLERANCE)
    # The worst interval starts on an edge, and so inside the bucket that the edge closes.
    last = [np.searchsorted(row[:-1], row + span, side="right") for row in edges]
    return int((np.stack(last) - np.arange(edges.shape[1])).max()) + 1
