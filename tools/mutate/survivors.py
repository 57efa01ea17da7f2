"""Mutants that no test can tell from the source, and why. That is no licence to remove their code."""

_SAVES_TRAFFIC = (
    "Without it a split also loads the next split's first tile, which is live but never multiplied."
)
_SAVES_MMAS = "Without it a warp multiplies a step that is then wholly masked. That costs only time."
_EQUAL_HEAD_SIZES = "It is always true in a kernel with D = Dv, as all that a mutant is built for are."

EXPLAINED = {
    "attention/long_sums.h: !(sum > 0)": "The logarithm of 0 gives the same anchor, and a NaN sum stays NaN.",
    "attention/long_sums.h: tile < end": "Without it the last segment is set aside too, and then taken back.",
    "attention/schedule.h: smaller(live.sink_end, live.begin)": (
        "It only estimates a request's keys, to choose how many splits it gets. Any number is right."
    ),
    "core/visibility.h: smaller(sink_end, key)": _SAVES_TRAFFIC,
    "core/visibility.h: smaller(end, key)": _SAVES_TRAFFIC,
    "core/visibility.h: smaller(begin, key)": "It keeps begin <= end, but the range is empty either way.",
    "core/visibility.h: larger(first, begin)": _SAVES_MMAS,
    "core/visibility.h: smaller(first + count, end)": _SAVES_MMAS,
    "loaders/converting.h: in_pool(cache, found)": (
        "It keeps a bad page id from overflowing a signed offset. A second test stops that offset being used."
    ),
    "loaders/copying.h: strip < Tile::kKeyStrips": _EQUAL_HEAD_SIZES,
    "loaders/copying.h: strip < Tile::kValueStrips": _EQUAL_HEAD_SIZES,
    "loaders/pages.h: end < tiles.count()": "For the last split, the cut falls after the last live key.",
    "kernels/plan.h: smaller(isa::thread_index() * each, requests)": (
        "The range's end is clamped too, so one that starts past the last request is empty."
    ),
    "mainloops/warp_specialized.h: turn < tiles": (
        "Without it the last turn also stages K, from the filler row, and no consumer reads it."
    ),
}
