import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.parsing import parse_commands, parse_pattern

LEFT, RIGHT, FORWARD = COMMANDS[:3]
commands = st.sampled_from(COMMANDS)


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("Go Forward.", FORWARD),
        ("**turn left**", LEFT),
        ("`turn_right`", RIGHT),
        ("turn-left", LEFT),
        ("\u201cpick up\u201d", "pickup"),
        ("Pick up the red ball", "pickup"),
        ("pick it up", "pickup"),
        ("move forward", FORWARD),
        ("forward", FORWARD),
        ("left", LEFT),
        ("open the door", "toggle"),
        ("put the key down", "drop"),
        ("Done!", "done"),
        ("1. go forward", FORWARD),
        ("go forward 2 steps", FORWARD),
        ("```\nturn left\n```", LEFT),
        ("```text\nturn left\n```", LEFT),
        ("\uff54\uff55\uff52\uff4e left", LEFT),
        ("Thought: I could turn left or turn right.\nAction: go forward", FORWARD),
        ("Thought: the key is on the left. Action: turn left", LEFT),
        ("Thought: my best move is to turn left\r\n**Action:** Turn Right", RIGHT),
        ("### Action:\n\ntoggle", "toggle"),
        ("Action: turn left\nNo, wait.\nAction: turn right", RIGHT),
        ("Action: turn left (so that I can go forward)", LEFT),
        ("Action: turn left to face the ball", LEFT),
        ("Action: turn to the left", LEFT),
        ("Action: go forward because turning left is useless", FORWARD),
        ("Action: I will turn right.", RIGHT),
        ("Action: turn left\nNext action: go forward", LEFT),
        ("Next action: go forward", FORWARD),
        ("Action: turn left\n\nAfter that my next move is go forward.", LEFT),
        ("Action: go forward\nThis move is safe.", FORWARD),
        ("The answer is left.", LEFT),
        ("Action: go forward\nObservation: a wall\nAction: turn left", FORWARD),
        ("Available actions: turn left, turn right\nAction: drop", "drop"),
        ("Previous action: turn left\n\ngo forward", FORWARD),
        ('{"thought": "not turn left", "action": "go forward"}', FORWARD),
        ('{"action": "go forward", "reason": "a left turn is useless"}', FORWARD),
        ("<action>turn left</action>", LEFT),
        (r"So \boxed{\text{turn right}}", RIGHT),
        ("<think>\nturn left? Action: drop\n</think>\n\ngo forward", FORWARD),
        ("turn left, I guess</think>toggle", "toggle"),
        ("I could turn left, but the ball is ahead. I will go forward.", FORWARD),
        ("I can't go forward, so I turn right.", RIGHT),
        ("Go forward, but don't turn left.", FORWARD),
        ("The best action is to turn left.", LEFT),
        ("To turn left is slow. To turn right is slower.\n\ngo forward", FORWARD),
        ("go forward\n\nThis brings me closer to the ball on the left.", FORWARD),
        ("<reasoning>Maybe this action: drop? No.</reasoning>\nI turn right.", RIGHT),
        ("toggle\n<reasoning>Then go forward.</reasoning>", "toggle"),
        ("[THINK]Action: drop[/THINK]left", LEFT),
        ("<|channel>thought\nAction: drop<channel|>go forward", FORWARD),
        ("<|channel|>analysis<|message|>drop<|end|><|start|>assistant<|channel|>final<|message|>toggle", "toggle"),
        ("Later I will drop it.\n<|ACTION|>pick up<|END|>", "pickup"),
        ("The form is <|ACTION|>NAME<|END|>, so:\n<|ACTION|>drop</|ACTION|>", "drop"),
        ('```json\n{"action": "toggle", "next": "action: go forward"}\n```', "toggle"),
        ('{"function": {"name": "act", "arguments": "{\\"action\\": \\"left\\"}"}}', LEFT),
        ('<tool_call>{"name": "turn_right", "arguments": {}}</tool_call>', RIGHT),
        ("act(command='forward')", FORWARD),
        ("Turn right to see the key so that I can pick it up.", RIGHT),
        ("To open the door I must face it, so I will turn left.", LEFT),
        ("Last step I chose to turn right. Now: forward", FORWARD),
        ("Previous moves:\n- drop\n- toggle\nI will turn left.", LEFT),
        ("Action: drop\nMy earlier action: pickup", "drop"),
        ("A second ago I went with pickup. Next: left", LEFT),
        ("Last turn's action: pickup\nI will turn right.", RIGHT),
        ("I picked up the key a moment ago and will now go forward.", FORWARD),
        ("Go forward to the last room.", FORWARD),
        ("I have decided to turn left.", LEFT),
        ("I turned twice, now go forward.", FORWARD),
        ("Thought: I saw it two turns ago.\nAction: drop", "drop"),
        ("Action: toggle Observation: it opens. Action: go forward", "toggle"),
    ],
)
def test_reads_replies_as_models_write_them(reply, command):
    assert parse_commands(reply) == [command]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Action:",
        "Action: jump",
        "turn",
        "turn around",
        "turn left or turn right",
        "Action: turn left or right",
        "Action: turn left/right",
        "Action: turn left, go forward",
        "turn left\nturn right",
        "I need to turn left. Then I will go forward.",
        "Turn left and go forward to the ball.",
        "Should I go forward?",
        "Don't go forward.",
        "Action: do not go forward",
        "The ball is on the left.",
        "You are right.",
        "I am not done.",
        "Mission: pick up the red ball",
        "Thought: I should turn left.",
        "Thought: turn left is good.\nAction: fly",
        "<think>I will go forward",
        "<think>go forward</think>",
        "Available actions: turn left, turn right, go forward",
        "go backward",
        "I am unable to go forward.",
        "The wrong move is to go forward.",
        "Action: turn around and go forward",
        "Action: go to the right door",
        "Action: move to the key and pick it up",
        "I need to find the key to open the door.",
        "I am close to the door",
        "Action: turn left. No wait, turn right",
        "Action: turn left (or turn right)",
        "Action: turn left\nAction: go forward",
        "Action: turn left\nWait, I should turn right.",
        "<reasoning>I will go forward.</reasoning>",
        "I need to get closer to pick up the key.",
        "1. walk to the door\n2. toggle",
        "Action:\n1. turn left\n2. walk to the door",
        "turn left\n(the key comes into view)\npickup",
        '[{"action": "turn left"}, {"action": "drop"}]',
        "Earlier I had to go forward.",
        "Turn left. Next: go forward",
        "Go forward followed by turn left.",
        "I played pickup. Then drop.",
    ],
)
def test_does_not_guess(reply):
    assert parse_commands(reply) == []


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("turn left, go forward, go forward", [LEFT, FORWARD, FORWARD]),
        ("Actions: turn left; then go forward and pick up the key.", [LEFT, FORWARD, "pickup"]),
        ("Action:\n1. turn right\n2. go forward x2\nThat will do.", [RIGHT, FORWARD, FORWARD]),
        ('["turn left", "toggle"]', [LEFT, "toggle"]),
        ("Action: turn left\nAction: go forward\nAction: pickup", [LEFT, FORWARD, "pickup"]),
        ("Action: turn left (face the key), go forward", [LEFT, FORWARD]),
        ("go forward three times", [FORWARD] * 3),
        ("Action: turn left, jump, go forward", []),
        ("turn left, go forward or toggle", []),
    ],
)
def test_several_actions(reply, expected):
    assert parse_commands(reply, max_actions=4) == expected


def test_a_cut_off_reply_counts_only_if_it_had_answered():
    assert parse_commands("Action: turn left\nThe reason for this is th", cut_off=True) == [LEFT]
    assert parse_commands("I will turn left") == [LEFT]
    assert parse_commands("I will turn left", cut_off=True) == []
    assert parse_commands("Thought: one possible next action is turn left, since the", cut_off=True) == []
    assert parse_commands("The format is\nAction: drop\nand the room has", cut_off=True) == []


def test_the_shared_replies():
    path = Path(__file__).parents[3] / "shared/replies.json"
    if not path.exists():
        pytest.skip("these replies are not a part of the repository")
    for case in json.loads(path.read_text()):
        wanted = [case["expected"]] if case["expected"] else []
        assert parse_commands(case["reply"], cut_off=case.get("cut_off", False)) == wanted, case


@given(
    st.lists(commands, min_size=1, max_size=5),
    st.sampled_from([str.upper, str.title, str]),
    st.sampled_from(["{}", "**{}**", '"{}"', "`{}`", "[{}]", " {} "]),
    st.sampled_from(["", "Action: ", "**Action**: ", "Thought: not drop, nor done.\nAction: ", "<think>drop</think>"]),
    st.sampled_from(["", ".", "\n", "\r\n"]),
)
def test_dress_does_not_change_the_answer(meant, case, wrap, before, after):
    reply = before + ", ".join(wrap.format(case(command)) for command in meant) + after
    assert parse_commands(reply, max_actions=5) == meant


RECOLLECTIONS = [
    *("A second ago I went with {}.", "I just played {}.", "My previous move: {}.", "Two turns ago I decided to {}."),
    *("I've used {} twice.", "{} got me here.", "{} failed.", "Last: {}.", "Before that, {}.", "I picked {} before."),
    *("History shows {}.", "Having attempted {}, I see more.", "The most recent command is {}.", "You told me to {}."),
    *("Last turn's action: {}.", "Until now it has been {}.", "We opted for {}.", "I said {} a moment ago."),
]


@pytest.mark.parametrize("recollection", RECOLLECTIONS)
def test_a_move_that_is_only_recalled_is_never_played(recollection):
    for recalled in ("pickup", "go forward"):
        past = recollection.format(recalled)
        assert parse_commands(past) == parse_commands(f"{past} Hm, the other way.") == []
        for present in ("Next: left", "Now: left", "I will turn left.", "\nAction: turn left", "\nleft"):
            assert parse_commands(f"{past} {present}") == [LEFT], present


@given(st.lists(commands, min_size=2, max_size=2, unique=True), st.sampled_from(["", "Action: ", "I will "]))
def test_alternatives_are_never_chosen_between(pair, lead):
    assert parse_commands(lead + " or ".join(pair), max_actions=3) == []


@given(st.lists(st.text(max_size=12) | commands | st.sampled_from(["Action:", "\n", "<think>", ","])), st.booleans())
def test_any_text_gives_at_most_one_real_command(pieces, cut_off):
    assert parse_commands(" ".join(pieces), cut_off=cut_off) in [[], *([command] for command in COMMANDS)]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("[CRANE]", ["[crane]"]),
        ("[slate] gave nothing.\nMy guess: **[moist]**", ["[moist]"]),
        ("<think>[slate]</think>[moist]", ["[moist]"]),
        ("[slate] or [moist]", []),
        ("crane", []),
        ("[cranes]", []),
    ],
)
def test_a_pattern_reads_another_game(reply, expected):
    assert parse_pattern(reply, re.compile(r"\[[a-z]{5}\]")) == expected


@pytest.mark.parametrize(
    ("pattern", "reply", "expected"),
    [
        (r"\[[KQRBN]?[a-h][1-8]\]", "I play [Nf3].", ["[Nf3]"]),
        (r"[KQRBN]?[a-h][1-8]", "Bb5", ["Bb5"]),
        (r"\[\w+\]", "[Nf3]", ["[Nf3]"]),
        (r"[a-z]+", "Crane", ["crane"]),
        (r"\[[a-z]{5}\]", "[SLATE] or [moist]", []),
    ],
)
def test_a_match_keeps_its_case_where_the_pattern_allows_that(pattern, reply, expected):
    assert parse_pattern(reply, re.compile(pattern)) == expected
