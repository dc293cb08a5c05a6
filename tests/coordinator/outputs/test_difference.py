from fleetcheck.checks.observations import Fact, Finding, Skipped
from fleetcheck.coordinator.outputs.difference import Difference
from tests.support.fleets import hostile_report, judged, numbered, speed


def changes(old, new):
    reports = (judged(seen, compare={"drift": "off"}) for seen in (old, new))
    return Difference(*reports, 0.12).text().splitlines()[2:]


def test_each_type_of_change_is_listed_once_with_its_nodes():
    before = [Fact("versions", {"torch": "2.12", "vllm": "1"}), speed(100, gpu="0")]
    after = [Fact("versions", {"torch": "2.13", "vllm": "1"}), speed(105, gpu="0")]
    broken = [after[0], speed(50, gpu="0"), Finding("x.y", subject="shard", message="cut")]
    assert changes(dict.fromkeys("abc", before), {"a": after, "b": broken, "d": after}) == [
        *("", "Nodes", "  pass -> fail  [b]", "  gone  [c]", "  new, pass  [d]"),
        *("", "Statuses", "  command: pass -> fail  [b]"),
        *("", "Findings", "  command: new: fleet.outlier speed (gpu=0)  [b]"),
        "  command: new: x.y shard  [b]",
        *("", "Facts", "  command.versions.torch: 2.12 -> 2.13  [a, b]"),
        *("", "Measurements", "  command.speed: 100 -> 50 (50% down, WORSE)  [b GPU 0]"),
    ]


def test_a_count_that_moves_at_all_is_shown():
    old, new = ({"a": [speed(n, None, name="nvlinks_up")]} for n in (18, 17))
    assert "nvlinks_up: 18 -> 17" in changes(old, new)[-1]


def test_what_a_skipped_check_did_not_report_has_not_changed():
    lines = changes({"a": [Fact("bios", 1), speed(1)]}, {"a": [Skipped("no GPU")]})
    assert not {"Facts", "Measurements"} & set(lines)


def test_no_change_and_nothing_in_common_are_told_apart():
    assert not Difference(hostile_report(), hostile_report(), 0.12)
    assert changes({"a": []}, {"a": []})[-1].startswith("No node changed")
    assert "no node in common" in changes({"a": []}, {"b": []})[-1]


def test_long_lists_are_cut_unless_all_is_asked_for():
    old, new = (judged(numbered([Fact("uuid", f"{t}{n}")] for n in range(99))) for t in "xy")
    difference = Difference(old, new, 0.12)
    assert "and 59 more changes" in difference.text()
    assert difference.text(everything=True).count("command.uuid") == 99


def test_hostile_text_is_escaped():
    assert "\x1b" not in Difference(judged({"a": []}), hostile_report(), 0.12).text()
