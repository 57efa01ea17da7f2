"""A vendor's two targets share most of their source, so `make test` runs most cases on only one of them."""

import zlib
from collections import defaultdict

SIBLINGS = (("gfx942", "gfx950"), ("sm_80", "sm_90a"))
FEWEST_TO_SHARE_OUT = 4  # a test with fewer cases runs them all on both


def repeats_among(items):
    """The runs that are left to ci/nightly. Every case keeps a target of each vendor."""
    for siblings in SIBLINGS:
        for pairs in _pairs_by_test(items, siblings):
            without_wgmma = [pair for pair in pairs if _repeats_sm_80(pair[1])]
            yield from (on_hopper for _, on_hopper in without_wgmma)
            others = [pair for pair in pairs if pair not in without_wgmma]
            if len(others) >= FEWEST_TO_SHARE_OUT:
                # Shuffled, or one target would get all the cases with one value of the last parameter.
                others.sort(key=lambda pair: zlib.crc32(pair[0].name.encode()))
                yield from (pair[index % 2] for index, pair in enumerate(others))


def _repeats_sm_80(item):
    return item.callspec.params["backend"] == "sm_90a" and item.get_closest_marker("no_wgmma")


def _pairs_by_test(items, siblings):
    """For each test function, the two runs of every case that it has on both targets."""
    tests = defaultdict(lambda: defaultdict(dict))
    for item in items:
        target = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if target in siblings and not item.get_closest_marker("slow"):
            tests[item.function][item.name.replace(target, "", 1)][target] = item
    return [
        [tuple(map(runs.get, siblings)) for runs in cases.values() if len(runs) == 2]
        for cases in tests.values()
    ]
