import codecs

import pytest

from minigrid_agentloop import Episode, Reply, Rewrite, Task
from minigrid_agentloop.data.notebooks import Notebooks, chain_names, rewrites
from minigrid_agentloop.errors import ConfigError
from tests.support.commands import evaluate
from tests.support.playing import make_settings

MEMORY = make_settings(memory={"mode": "branch", "max_lines": 3}).memory
FIRST, SECOND = chain_names(MEMORY, 1, 2)
TEXT = "# Заметки\n- 鍵は左 🔑\n- مفتاح"


@pytest.fixture
def notebooks(tmp_path):
    return Notebooks(tmp_path, [FIRST, SECOND], MEMORY, len)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode() + b"\r\n\r\n",
        TEXT.replace("\n", "  \r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
    ],
)
def test_a_notebook_reads_the_same_however_it_was_saved(tmp_path, notebooks, data):
    (tmp_path / "seed.md").write_bytes(data)
    (tmp_path / SECOND).write_text("its own")
    assert notebooks.read() == {FIRST: TEXT, SECOND: "its own"} and not notebooks.flawed


def test_an_over_long_one_is_cut_at_a_lines_end_and_a_binary_one_is_refused(tmp_path, notebooks):
    (tmp_path / FIRST).write_text("1\n2\n3\n4")
    (tmp_path / SECOND).write_text(f"short\n{'long' * 99}")
    assert notebooks.read() == {FIRST: "1\n2\n3", SECOND: "short"} and notebooks.flawed == [FIRST, SECOND]
    (tmp_path / FIRST).write_bytes(b"\xff\x00\x01")
    with pytest.raises(ConfigError, match=r"byte 1 is invalid\. Save it as UTF-8"):
        Notebooks(tmp_path, [FIRST], MEMORY, len).read()
    assert notebooks.begin_step()[FIRST] == "1\n2\n3"  # a run that is under way goes on, and leaves the file alone
    notebooks.commit({FIRST: "new"})
    assert (tmp_path / FIRST).read_bytes() == b"\xff\x00\x01"


def test_a_users_edit_wins_over_a_commit_and_over_a_resume(tmp_path, notebooks):
    notebooks.begin_step()
    (tmp_path / SECOND).write_text("mine")
    notebooks.commit({FIRST: "later", SECOND: "later"})
    assert notebooks.read() == {FIRST: "later", SECOND: "mine"}
    notebooks.restore({FIRST: "saved", SECOND: "saved"})
    assert notebooks.read() == {FIRST: "saved", SECOND: "mine"}


def test_of_a_shared_notebook_the_best_change_is_kept_and_never_a_failed_episodes():
    def wrote(text, reward, error=None):
        return Episode(
            Task("A", 0), reward=reward, error=error, notebook="old", rewrite=Rewrite("", Reply(""), 8, text)
        )

    groups = [(0, [wrote("poor", 0), wrote("good", 1)]), (1, [wrote("old", 2), wrote("lost", 3, error="down")])]
    assert rewrites(MEMORY.model_copy(update={"mode": "shared"}), groups) == {"shared_train.md": "good"}
    assert rewrites(MEMORY, groups) == {FIRST: "poor", SECOND: "good"}


@pytest.mark.slow
def test_eval_reads_copies_and_compares_them_with_none(tmp_path, capsys):
    (memory := tmp_path / "memory").mkdir()
    (memory / "shared_train.md").write_text("1\n2\n3")
    shared = ["minigrid.eval.policy=random", "minigrid.levels=HiddenKey", "minigrid.eval.episodes=6", "memory=shared"]
    options = [f"minigrid.memory.dir={memory}", "minigrid.memory.max_lines=2", "minigrid.eval.compare_memory=true"]
    levels, played = evaluate(
        tmp_path / "eval", *shared, *options, "minigrid.attempts.count=2", "minigrid.attempts.carry=both"
    )
    said = capsys.readouterr().out
    assert {episode["earlier"][0]["notebook"] for episode in played} == {"1\n2"} and "cut at a line's end" in said
    assert "on 6 shared seeds" in said and len(levels["HiddenKey"]["success_by_attempt"]) == 2
    assert '"notebook":"1' not in (tmp_path / "eval/blank/episodes.jsonl").read_text()
    assert [(path.name, path.read_text()) for path in memory.iterdir()] == [("shared_train.md", "1\n2\n3")]
    page = (tmp_path / "eval/report.html").read_text()
    assert "success by attempt" in page and "random, memory blanked" in page and '"frames":null' not in page
