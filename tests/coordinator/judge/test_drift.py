from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck.checks.observations import Fact, Finding
from tests.support.fleets import blamed, judged, numbered, result_on

GPUS, COMPUTE = {"check": "gpus"}, {"check": "compute"}
DIGEST = {"check": "digest", "path": "/model"}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


def fleet(name, values):
    return numbered([Fact(name, value)] for value in values)


def messages(report):
    return {
        node: [f.message for f in found] for node, found in blamed(report, "fleet.drift").items()
    }


def test_the_minority_is_blamed_and_a_version_only_warns():
    report = judged(fleet("driver", ["580.159"] * 17 + ["570.124"] + ["580.159"] * 14), GPUS)
    assert messages(report) == {"gpu-17": ["31 nodes have driver 580.159, gpu-17 has 570.124"]}
    assert (report.verdict, result_on(report, "gpu-17").status) == ("pass", "warn")


def test_a_tie_names_both_sides():
    texts = ["no majority: gpu-0, gpu-2 have driver a; gpu-1, gpu-3 have b"]
    assert messages(judged(fleet("driver", "abab"), GPUS)) == numbered([texts] * 4)


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=9), st.randoms())
def test_exactly_those_outside_a_clear_majority_are_blamed_in_any_order(values, random):
    seen = fleet("driver", values)
    (most, votes), *others = Counter(values).most_common()
    tied = bool(others) and others[0][1] == votes
    texts = messages(judged(seen, GPUS))
    assert texts.keys() == {
        node for node, value in numbered(values).items() if tied or value != most
    }
    assert messages(judged(dict(random.sample(list(seen.items()), len(seen))), GPUS)) == texts


@pytest.mark.slow
@given(JSON, JSON)
def test_whatever_a_fact_holds_the_majority_is_never_blamed(usual, odd):
    texts = messages(judged(fleet("driver", [usual, usual, odd]), GPUS))
    assert texts.keys() <= (set() if usual == odd else {"gpu-2"})


@pytest.mark.parametrize(
    ("check", "fact", "keys", "verdict"),
    [
        (GPUS, "driver", {"compare": {"drift": "fail"}}, "fail"),
        ({**GPUS, "severity": "warn"}, "driver", {"compare": {"drift": "fail"}}, "pass"),
        (DIGEST, "fingerprint", {}, "fail"),
        (DIGEST, "fingerprint", {"compare": {"drift": "warn"}}, "fail"),
        (DIGEST, "fingerprint", {"compare": {"drift": "off"}}, "pass"),
        (DIGEST, "fingerprint", {"compare": {"ignore": "digest.finger*"}}, "pass"),
        ({"check": "tokenizer", "path": "/model"}, "fingerprint", {}, "fail"),
    ],
)
def test_what_fails(check, fact, keys, verdict):
    assert judged(fleet(fact, "aab"), check, **keys).verdict == verdict


def test_fingerprints_are_compared_only_on_one_platform():
    pairs = [("H100", "a"), ("H100", "a"), ("H100", "b"), ("A100", "c")]
    report = judged(
        numbered([Fact("platform", p), Fact("fingerprint", f)] for p, f in pairs), COMPUTE
    )
    assert [node.status for node in report.nodes] == ["pass", "pass", "fail", "pass"]
    assert "2 nodes have fingerprint a" in result_on(report, "gpu-2").summary
    assert "same platform" in result_on(report, "gpu-3").not_checked[0].reason


def test_the_file_that_differs_is_named_and_a_flood_is_cut():
    good = {f"shard-{n:02}": "aa" for n in range(49)}
    values = [good, good, good, good | {"shard-07": "bb"}, dict.fromkeys(good, "cc")]
    texts = messages(judged(fleet("files", values), DIGEST))
    assert texts["gpu-3"] == ["3 nodes have files.shard-07 aa, gpu-3 has bb"]
    assert (len(texts["gpu-4"]), texts["gpu-4"][-1]) == (9, "41 more entries of files differ")


def test_a_missing_gpu_reads_well_and_a_few_pages_of_memory_do_not_count():
    def cards(count, less=0):
        return [
            {"index": n, "name": "H100", "memory_bytes": (80 << 30) - less} for n in range(count)
        ]

    report = judged(fleet("gpus", [cards(8), cards(8, 65536), cards(7)]), GPUS)
    card = "(memory_bytes=80 GiB, name=H100)"
    assert messages(report) == {"gpu-2": [f"2 nodes have gpus 8 x {card}, gpu-2 has 7 x {card}"]}


def test_long_values_are_cut_to_where_they_differ():
    values = ["x" * 900 + word + "y" * 900 for word in ("OLD", "OLD", "NEW")]
    (texts,) = messages(judged(fleet("driver", values), GPUS))["gpu-2"]
    assert "OLD" in texts
    assert "NEW" in texts
    assert len(texts) < 300


def test_facts_that_differ_on_every_node_never_count():
    assert not messages(judged(fleet("addresses", "aab"), GPUS))
    for name in ("gpu_uuid", "UUIDs", "free_bytes", "serial"):
        assert not messages(judged(fleet(name, "ab")))
    unique = judged(fleet("rack", "abc"))
    assert not messages(unique)
    assert "not counted as drift" in result_on(unique, "gpu-0").not_checked[0].reason
    assert messages(judged(fleet("machine", "aab"))).keys() == {"gpu-2"}


def test_failed_nodes_do_not_outvote_passing_ones_and_unfinished_ones_do_not_vote():
    old, new = Fact("driver", "570"), Fact("driver", "580")
    wrong = Finding("gpus.driver", message="too old")
    assert "gpu-2" not in messages(judged(numbered([[old, wrong], [old, wrong], [new]]), GPUS))
    cut = Finding("check.timeout", severity="error", message="stuck")
    assert not messages(judged(numbered([[old, cut], [new], []]), GPUS))


@pytest.mark.parametrize(
    ("check", "values", "action", "hint"),
    [
        (DIGEST, "aab", "replace_file", "copy the files"),
        (COMPUTE, "aab", "inspect_hardware", "test this node's GPUs"),
        (DIGEST, "ab", "fix_software", "a third node"),
    ],
)
def test_corruption_has_the_fix_of_its_kind(check, values, action, hint):
    *_, (finding,) = blamed(judged(fleet("fingerprint", values), check), "fleet.drift").values()
    assert (finding.action, hint in finding.hint) == (action, True)
