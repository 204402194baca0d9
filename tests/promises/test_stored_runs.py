"""What users stored with earlier releases opens, resumes, evaluates and exports."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from minigrid_agentloop import load_episodes, load_metrics, read_episodes
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.models.shards import read_shards, read_weights
from tests.support.commands import command, evaluate
from tests.support.runs import Run, assert_each_chain_read_its_own_last_rewrite

RELEASE = Path(__file__).parents[1] / "stored/release-0.1"
SECOND_RELEASE = RELEASE.with_name("release-0.2")
# The overrides with which they were made.
SMALL = ["minigrid.tiny.width=32", "minigrid.tiny.layers=1", "minigrid.episode.max_turns=4", "minigrid.rows.val=4"]
DEMOS = ["minigrid.levels=GoToObjS4", "minigrid.demos.noise=0.2", "minigrid.demos.max_turns=2", "minigrid.rows.val=4"]
TRAIN = [
    *SMALL,
    *("minigrid.levels=[GoToObjS4,HiddenKey]", "memory=branch", "minigrid.attempts.count=2"),
    *("minigrid.attempts.carry=both", "minigrid.curriculum.kind=adaptive", "minigrid.credit.step_weight=1"),
    *("minigrid.reward.weights.wasted=0.3", "minigrid.episode.train_max_turns=3", "minigrid.rows.train=8"),
    *("minigrid.log.train_share=1", "data.train_batch_size=2", "actor_rollout_ref.actor.ppo_mini_batch_size=2"),
    "actor_rollout_ref.model.lora_rank=4",
]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """A copy as the working directory, and so at another path than the one that its files name."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "moved"))


def plays(episodes):
    """Without the fields that a turn has gained since, and the probabilities, of which `eval` logs more."""
    played = {}
    for each in episodes:
        turns = [
            {key: turn[key] for key in turn.keys() - {"info", "reward", "probabilities"}} for turn in each["turns"]
        ]
        played[each["level"], each["seed"]] = (turns, each["reward"], each.get("notebook"))
    return played


def logged(folder):
    return [json.loads(line) for line in (RELEASE / folder / "episodes.jsonl").read_text().splitlines()]


def assert_took_a_third_step(run):
    assert "Resuming from step 2" in run.output and run.steps == [0, 1, 2, 3]
    moments = read_shards(run.checkpoint(3) / "actor/optim_world_size_1_rank_0.pt")["state"]
    assert {int(each["step"]) for each in moments.values()} == {3}
    before, after = (read_weights(run.checkpoint(step) / "actor") for step in (2, 3))
    assert 1e-4 < max((after[name] - before[name]).abs().max() for name in before) < 1e-3  # one update at 7e-4


@pytest.mark.parametrize("folder", ["train", "demos", "eval-sft", "eval-random"])
def test_every_episode_is_read(folder):
    rewards = [record["reward"] for record in logged(folder)]
    assert [episode.reward for episode in read_episodes(f"{folder}/episodes.jsonl")] == rewards != []
    assert load_episodes(folder).reward.tolist() == rewards


def test_the_frames_find_groups_that_the_release_did_not_number():
    groups = load_episodes("train").groupby(["step", "phase", "group"])
    assert groups.size().tolist() == [1] * 8 + [4] * 4 + [1] * 8
    assert (load_metrics("train").step.tolist(), load_metrics("sft").step.tolist()) == ([0, 1, 2], [1, 2, 3])


@pytest.mark.slow
def test_the_training_run_resumes_with_its_notebooks_and_tasks(tmp_path, quick_start):
    run = Run(tmp_path, quick_start, sizes=TRAIN)
    Path("train").rename(run.out_dir)
    tasks = {path: path.stat().st_mtime_ns for path in run.out_dir.glob("rows/*/*")}
    run.finish("trainer.total_training_steps=3")
    assert run.episodes[: len(logged("train"))] == logged("train")
    assert_each_chain_read_its_own_last_rewrite(run, steps=3, group_size=4)
    assert_took_a_third_step(run)
    assert tasks == {path: path.stat().st_mtime_ns for path in tasks} != {}


@pytest.mark.slow
def test_the_second_releases_run_needs_none_of_its_overrides_to_resume(tmp_path, quick_start, server_url):
    run = Run(tmp_path, quick_start, sizes=[])
    shutil.copytree(SECOND_RELEASE / "train", run.out_dir)
    _, episodes = evaluate(Path("again"), f"minigrid.env.url={server_url}", f"minigrid.eval.model={run.out_dir}")
    assert plays(episodes) == plays(run.played(2, "val")) != {}
    assert command("export", f"minigrid.export.run={run.out_dir}", "minigrid.out_dir=now") == 0
    assert json.loads(Path("now/trained_layouts.json").read_text())["levels"]["UnlockLocal"]
    assert command("report", str(run.out_dir), "--output", "second.html") == 0
    assert "UnlockLocal" in Path("second.html").read_text()

    run.finish("trainer.total_training_steps=3", "minigrid.log.train_share=1", "minigrid.log.tokens_every=1")
    assert_took_a_third_step(run)
    assert "minigrid.env.actions=skills" in run.output and "norm_adv_by_std_in_grpo=False" in run.output
    assert [episode["level"] for episode in run.played(3)] == ["UnlockLocal"] * 8
    assert (run.out_dir / "groups.jsonl").read_text().startswith((SECOND_RELEASE / "train/groups.jsonl").read_text())


@pytest.mark.slow
def test_the_fine_tuning_resumes_where_the_release_was(quick_children, capsys):
    shutil.rmtree("sft/model")
    shutil.rmtree("sft/checkpoints/global_step_3")
    Path("sft/checkpoints/latest_checkpointed_iteration.txt").write_text("2")
    assert command("sft", "minigrid.sft.demos=demos", "minigrid.out_dir=sft") == 0
    assert "Resuming from step 2" in capsys.readouterr().out
    losses = [load_metrics(root / "sft")["train/loss"].tolist() for root in (Path(), RELEASE)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    # The release took its last step at a rate of 0, and now that is 7.5e-4.
    ours, theirs = (load_file(root / "sft/model/model.safetensors") for root in (Path(), RELEASE))
    assert 1e-4 < max((ours[name] - theirs[name]).abs().max() for name in ours) < 1e-3


@pytest.mark.slow
def test_demonstrations_and_an_evaluation_are_extended(server_url, capsys):
    at = f"minigrid.env.url={server_url}"
    assert command("demos", at, *DEMOS, "minigrid.demos.episodes=32", "minigrid.out_dir=demos") == 0
    again = ["minigrid.eval.policy=random", "minigrid.levels=GoToObjS4", "minigrid.episode.max_turns=4"]
    _, episodes = evaluate(Path("eval-random"), at, *again, "minigrid.eval.episodes=5")
    said = capsys.readouterr().out
    assert "1 of 5 episodes to play" in said and len(list(read_episodes("demos/episodes.jsonl"))) > len(logged("demos"))
    assert Path("demos/episodes.jsonl").read_text().startswith((RELEASE / "demos/episodes.jsonl").read_text())
    assert episodes[:4] == logged("eval-random")


@pytest.mark.slow
@pytest.mark.parametrize(
    "who",
    [
        ["minigrid.eval.model=train"],
        ["minigrid.eval.model=merged"],
        ["minigrid.eval.model=train/tiny-model", "minigrid.eval.adapter=adapter"],
    ],
    ids=["run", "merged", "adapter"],
)
def test_the_run_and_its_exports_play_as_it_was_validated(who, server_url):
    scoring = ["minigrid.eval.episodes=4", "minigrid.reward.weights.wasted=0.3"]  # an export does not bring these
    _, episodes = evaluate(Path("again"), f"minigrid.env.url={server_url}", *who, *scoring)
    assert plays(episodes) == plays(each for each in logged("train") if (each["step"], each["phase"]) == (2, "val"))


@pytest.mark.slow
def test_the_fine_tuned_model_plays_as_it_did(server_url):
    _, episodes = evaluate(Path("again"), f"minigrid.env.url={server_url}", "minigrid.eval.model=sft")
    assert plays(episodes) == plays(logged("eval-sft"))


@pytest.mark.parametrize(
    ("run", "form", "then"),
    [("train", "merged", "merged"), ("train", "adapter", "adapter"), ("sft", "merged", "sft/model")],
)
def test_an_export_is_what_the_release_made(run, form, then):
    assert (
        command("export", f"minigrid.export.run={run}", f"minigrid.export.format={form}", "minigrid.out_dir=now") == 0
    )
    torch.testing.assert_close(*(load_file(next(Path(each).glob("*.safetensors"))) for each in ("now", then)))
    assert Path("now/trained_layouts.json").read_text() == Path(then, "trained_layouts.json").read_text()
    notebooks = [{path.name: path.read_text() for path in Path(each).glob("memory/*")} for each in ("now", then)]
    assert notebooks[0] == notebooks[1]


def test_training_starts_from_an_export_with_its_settings():
    config = resolve(["actor_rollout_ref.model.path=sft"])
    assert (config.began_as, config.settings.levels, config.settings.context.max_turns) == ("SFT", ["GoToObjS4"], 1)


@pytest.mark.slow
def test_a_config_that_lacks_a_newer_key_gets_its_default(capsys):
    """A whole section goes here, as if it had been added since."""
    config = yaml.safe_load(Path("train/config.yaml").read_text())
    del config["minigrid"]["prompt"]["thinking"], config["minigrid"]["env"], config["minigrid"]["export"]
    Path("train/config.yaml").write_text(yaml.safe_dump(config))
    assert command("export", "minigrid.export.run=train", "minigrid.out_dir=now") == 0
    assert command("train", *TRAIN, "minigrid.out_dir=train", "minigrid.prompt.thinking=true") == 2
    assert "minigrid.prompt.thinking was False, and is now True" in capsys.readouterr().err


@pytest.mark.slow
def test_one_report_shows_them_all():
    assert command("report", "train", "sft", "demos", "eval-sft", "eval-random", "--output", "all.html") == 0
    page = Path("all.html").read_text()
    for expected in ("train, step 2", "sft, step 3", "sft: fine-tuning", "rank0_br0_train.md", "on 4 shared seeds"):
        assert expected in page
