import html
import math
import os
import re
import time
from dataclasses import replace

import pytest

from mpstrain.api.errors import InputError
from mpstrain.api.report import Summary
from mpstrain.results import experiments, report
from mpstrain.run import layout, records, scalars
from tests.configs import plain
from tests.programs import mpstrain
from tests.testbed.cache import REPOSITORY

FORMATS = REPOSITORY / "tests/formats"
RATE = "algo.algo_params.learning_rate"


def log(directory, returns, *, first=1, ms=1000, tag="episode/return"):
    """Logs one attempt's returns, given by iteration. An iteration has 100 steps."""
    writer, previous = scalars.ScalarWriter(directory, first), first - 1
    for iteration, value in returns.items():
        parts = {f"time/{part}_ms": ms / 3 for part in ("learner_train", "learner_wait", "replay", "collector")}
        speed = {"time/iterations": iteration - previous, "time/iteration_ms": ms, "time/steps_per_s": 100_000 / ms}
        writer.add(iteration, {tag: value, "env_steps": 100 * iteration} | parts | speed)
        previous = iteration
    writer.flush(directory)


def write_run(
    directory, seed=1, returns=None, *, keys=None, status="completed", score=None, ms=1000, seen=None, **names
):
    """Writes a run directory. `seen` is what the run found out about its device, and a status of None is no summary."""
    directory.mkdir(parents=True)
    names = {"task": "pendulum", "algorithm": "sac", "simulator": "torch"} | names
    given = {"algo.seed": seed, "training.log_dir": ascii(directory)} | (keys or {})
    records.write_config(directory, plain(**names, keys=given))
    log(directory, {1: 0, 2: 1} if returns is None else returns, ms=ms)
    if status:
        evaluation = score and {"episodes": 10, "mean_return": score, "std_return": 99, "mean_length": 5}
        manifest = {"cuda_process_sharing": seen or {"learner_device": "cpu"}}
        summary = Summary(status=status, evaluation=evaluation, final_mean_reward=score, runtime_manifest=manifest)
        (directory / layout.SUMMARY).write_text(summary.model_dump_json())
    return directory


def names(*paths):
    return [run.name for run in experiments.load_runs(paths)[0]]


def grouped(*paths):
    return experiments.by_experiment(experiments.load_runs(paths)[0])


def members(*paths):
    return {group.label: [run.name for run in group.runs] for group in grouped(*paths)}


def return_curve(folder, axis="steps"):
    (group,) = grouped(folder)
    return report.mean_curve(group, "episode/return", axis)


def pairs(line):
    return list(zip(line.x.tolist(), line.y.tolist(), strict=True))


def page(folder, **options):
    report.write([folder], folder / "report.html", **options)
    return (folder / "report.html").read_text()


def table(text, name):
    """Returns the text of each cell below the heading."""
    rows = re.search(f'<table id="{name}">(.*?)</table>', text, re.DOTALL)[1].split("<tr>")[2:]
    cells = [re.split("<td[^>]*>", row)[1:] for row in rows]
    return [[html.unescape(re.sub("<[^>]*>", "", cell)).strip() for cell in row] for row in cells]


def test_runs_are_found_at_any_depth_even_inside_a_run_but_not_in_hidden_folders(tmp_path):
    for path in ("a", "pack/deep/b", ".trash/c", "pack/.d", "a/copy", "a/checkpoints/e"):
        write_run(tmp_path / path)
    assert names(tmp_path) == ["a", "copy", "b"]
    assert names(tmp_path / ".trash", tmp_path / "a/copy") == ["c", "copy"]


def test_a_run_is_listed_once_however_it_is_reached(tmp_path):
    run, folder = write_run(tmp_path / "runs/a"), tmp_path / "runs"
    (folder / "latest").symlink_to(run)
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to(tmp_path / "gone")
    (folder / "linked").symlink_to(write_run(tmp_path / "elsewhere/b"))
    assert names(folder, run, folder / "latest", folder) == ["a", "b"]


def test_runs_of_the_same_name_are_told_apart_by_their_parents(tmp_path):
    for path in ("x/seed-1", "y/seed-1", "y/seed-2", "new/pack/m", "old/pack/m"):
        write_run(tmp_path / path)
    assert names(tmp_path) == ["new/pack/m", "old/pack/m", "x/seed-1", "y/seed-1", "seed-2"]


@pytest.mark.parametrize(
    ("name", "cause"), [("empty", "has none beneath it"), ("typo", "No such file"), ("file", "Not a directory")]
)
def test_a_path_with_no_run_is_refused_with_the_cause_and_the_fix(tmp_path, name, cause):
    (tmp_path / "empty/plots").mkdir(parents=True)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=f"{name} is not a run directory.*{cause}.*Give a run's training.log_dir"):
        experiments.load_runs([write_run(tmp_path / "run"), tmp_path / name])


@pytest.mark.parametrize("file", [layout.CONFIG, layout.SUMMARY])
def test_a_damaged_run_is_a_warning_beneath_a_folder_and_an_error_when_named_or_alone(tmp_path, file):
    write_run(tmp_path / "sound")
    broken = write_run(tmp_path / "pack/broken")
    (broken / file).write_text("{")
    found, warnings = experiments.load_runs([tmp_path])
    assert ([run.name for run in found], warnings) == (["sound"], [f"broken is left out: {broken / file} is damaged."])
    with pytest.raises(InputError, match="is damaged"):
        experiments.load_runs([tmp_path, broken])
    with pytest.raises(InputError, match=r"none of the runs can be read.*is damaged"):
        experiments.load_runs([tmp_path / "pack"])


def test_a_run_whose_metrics_cannot_be_opened_is_a_warning(tmp_path):
    write_run(tmp_path / "sound")
    (events,) = write_run(tmp_path / "broken").glob("events.*")
    events.unlink()
    events.symlink_to(tmp_path / "gone")
    found, (warning,) = experiments.load_runs([tmp_path])
    assert [run.name for run in found] == ["sound"]
    assert f"{events} cannot be read" in warning


def test_the_seed_and_incidental_keys_do_not_split_a_group(tmp_path):
    incidental = {"training.threads": 3, "training.logger": "wandb", "algo.save_interval": 7, "training.no_play": True}
    write_run(tmp_path / "a", 1, seen={"learner_device": "cuda:0"})
    write_run(tmp_path / "b", 2, keys=incidental | {"training.device": "cuda:1"}, seen={"learner_device": "cuda:1"})
    assert members(tmp_path) == {"sac on pendulum": ["a", "b"]}


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        (RATE, "0.001", "0.01"),
        ("algo.max_iterations", "100", "200"),
        ("training.cuda_process_sharing", "null", "mps"),
        ("training.replay_pipeline", "cpu_pinned_double_buffer", "gpu_resident"),
    ],
)
def test_a_key_that_changes_learning_or_speed_splits_a_group_and_labels_it(tmp_path, key, first, second):
    for name, seed, value in (("a", 1, first), ("b", 1, second), ("c", 2, first)):
        write_run(tmp_path / name, seed, keys={key: value, "algo.gamma": 0.9})
    short = key.rpartition(".")[2]
    assert members(tmp_path) == {f"{short}={first}": ["a", "c"], f"{short}={second}": ["b"]}


def test_runs_of_one_configuration_are_split_by_the_device_and_the_mps_that_they_really_had(tmp_path):
    write_run(tmp_path / "a", seen={"learner_device": "cpu"})
    write_run(tmp_path / "b", seen={"learner_device": "cuda:0"})
    write_run(tmp_path / "c", seen={"learner_device": "cuda:0", "effective": "mps"})
    write_run(tmp_path / "d", status=None)
    assert members(tmp_path) == {
        "cuda_process_sharing=null, device=cpu": ["a"],
        "cuda_process_sharing=null, device=cuda": ["b"],
        "cuda_process_sharing=mps, device=cuda": ["c"],
        "cuda_process_sharing=null, device=auto": ["d"],
    }


def test_a_label_leaves_out_the_defaults_that_follow_from_the_algorithm(tmp_path):
    write_run(tmp_path / "a", algorithm="sac")
    write_run(tmp_path / "b", algorithm="flashsac")
    assert members(tmp_path) == {"sac": ["a"], "flashsac": ["b"]}


def test_a_value_of_a_users_task_means_the_same_however_it_was_typed(tmp_path):
    for name, cost in (("a", "1e-3"), ("b", "0.001"), ("c", "0.5")):
        write_run(tmp_path / name, keys={"env.cost": cost}, task="reach:make")
    assert members(tmp_path) == {"env.cost=0.001": ["a", "b"], "env.cost=0.5": ["c"]}


def test_an_unrecorded_default_does_not_split_a_group_and_an_unknown_key_does(tmp_path):
    def rewrite(run, change):
        config = records.read_config(run)
        records.write_config(run, replace(config, values=change(config.values)))

    write_run(tmp_path / "a")
    rewrite(write_run(tmp_path / "older"), lambda values: {k: v for k, v in values.items() if k != "algo.use_symmetry"})
    rewrite(write_run(tmp_path / "newer"), lambda values: values | {"algo.novelty": 2})
    assert members(tmp_path) == {"sac on pendulum": ["a", "older"], "novelty=2": ["newer"]}


def test_the_mean_and_its_band_span_only_what_every_run_covers(tmp_path):
    write_run(tmp_path / "a", 1, {1: 0, 3: 20, 5: 40})
    write_run(tmp_path / "b", 2, {2: 12, 4: 36})
    curve = return_curve(tmp_path)
    # At 200, 300 and 400 steps, the first run has 10, 20 and 30, and the second has 12, 24 and 36.
    assert pairs(curve.mean) == [(200, 11), (300, 22), (400, 33)]
    assert curve.deviation == pytest.approx([math.sqrt(2), math.sqrt(8), math.sqrt(18)])
    assert [pairs(line) for line in curve.overhangs] == [[(100, 0), (200, 10)], [(400, 30), (500, 40)]]


def test_the_chart_draws_the_band_one_deviation_either_side_in_a_fitting_unit_of_time(tmp_path, monkeypatch):
    for seed in (1, 2, 3):
        write_run(tmp_path / str(seed), seed, {1: seed, 5: 10 * seed}, ms=60_000)
    monkeypatch.setattr(report, "_svg", lambda axes: axes)
    axes = report.curve_chart([(return_curve(tmp_path, "time"), report.pen_of(0))], "time", report.LARGE)
    (band,) = axes.collections
    assert set(map(tuple, band.get_paths()[0].vertices)) == {(1, 1), (1, 3), (5, 10), (5, 30)}
    assert axes.get_xlabel() == "wall time in minutes"


def test_runs_that_do_not_overlap_have_no_mean(tmp_path):
    write_run(tmp_path / "a", 1, {1: 0, 2: 1})
    write_run(tmp_path / "b", 2, {3: 5, 4: 6})
    curve = return_curve(tmp_path)
    assert (curve.mean, len(curve.overhangs)) == (None, 2)


def test_a_value_that_is_not_finite_does_not_spoil_the_mean(tmp_path):
    write_run(tmp_path / "a", 1, {1: 0, 2: math.nan, 3: 4})
    write_run(tmp_path / "b", 2, {1: 0, 2: 4, 3: 4})
    assert pairs(return_curve(tmp_path).mean) == [(100, 0), (200, 3), (300, 4)]


def test_a_run_that_did_not_complete_is_drawn_apart_and_does_not_cut_the_mean_short(tmp_path):
    write_run(tmp_path / "a", 1, {1: 0, 9: 10})
    write_run(tmp_path / "b", 2, {1: 2, 9: 20})
    write_run(tmp_path / "c", 3, {1: -50}, status="failed")
    write_run(tmp_path / "d", 4, {1: 7, 2: 8}, status=None)
    curve = return_curve(tmp_path)
    assert pairs(curve.mean) == [(100, 1), (900, 15)]
    assert [pairs(line) for line in curve.left_out] == [[(100, -50)], [(100, 7), (200, 8)]]


def test_seeds_that_are_all_still_running_have_a_mean_without_the_one_that_failed(tmp_path):
    write_run(tmp_path / "a", 1, {1: 0, 2: 2}, status=None)
    write_run(tmp_path / "b", 2, {1: 2, 2: 6, 3: 9}, status=None)
    write_run(tmp_path / "c", 3, {1: -50}, status="failed")
    assert pairs(return_curve(tmp_path).mean) == [(100, 1), (200, 4)]


def test_against_wall_time_runs_are_averaged_at_the_same_second(tmp_path):
    write_run(tmp_path / "fast", 1, {2: 20, 4: 40}, ms=1000)
    write_run(tmp_path / "slow", 2, {1: 10, 2: 20, 4: 40}, ms=2000)
    assert pairs(return_curve(tmp_path, "time").mean) == [(2, 15), (4, 30)]


def test_a_resumed_runs_wall_time_counts_neither_the_stop_nor_the_work_that_was_lost(tmp_path, monkeypatch):
    run = write_run(tmp_path / "a", returns={10: 1, 20: 2, 30: -1}, ms=1000)
    next_day = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: next_day)
    log(run, {30: 3, 40: 4}, first=26, ms=500)
    assert pairs(return_curve(run, "time").mean) == [(10, 1), (20, 2), (25, 3), (30, 4)]


def test_final_results_average_completed_runs_and_name_the_others(tmp_path):
    for seed, score, ms in ((1, 10, 1000), (2, 20, 500), (3, 60, 250)):
        write_run(tmp_path / f"a{seed}", seed, score=score, ms=ms)
    write_run(tmp_path / "a4", 4, status="failed", score=-1000, ms=1)
    write_run(tmp_path / "a5", 5, status="interrupted", score=-1000, ms=1)
    write_run(tmp_path / "a6", 6, status=None, ms=1)
    write_run(tmp_path / "b", keys={"algo.gamma": 0.5})
    text = page(tmp_path)
    # The deviations are the roots of 1400 / 2 for the returns, 46,667 / 2 for the speeds and 1.167 / 2 for the times.
    counts = "3 of 6, 1 failed, 1 interrupted, 1 unfinished"
    assert table(text, "final-results") == [
        ["gamma=0.99", counts, "30.0 ± 26.5 (n = 3)", "10.0 to 60.0", "30.0 ± 26.5", "233 ± 153", "1.2 ± 0.8 seconds"],
        ["gamma=0.5", "1 of 1", "not evaluated", "", "", "100", "2.0 seconds"],
    ]
    assert table(text, "settings") == [["algo.gamma", "0.99", "0.5"], ["algo.seed", "1, 2, 3, 4, 5, 6", "1"]]
    assert "(mean of 3 of 6 runs)" in text
    assert "same seed" not in text


def test_a_tasks_own_measures_are_averaged_over_seeds_and_drawn_before_the_tables(tmp_path):
    for seed, error in ((1, 0.1), (2, 0.3)):
        run = write_run(tmp_path / f"a{seed}", seed, score=5)
        stored = records.read_summary(run)
        measured = stored.model_copy(update={"task_measures": {"velocity_error": error}})
        (run / layout.SUMMARY).write_text(measured.model_dump_json())
        log(run, {3: error}, first=3, tag="task/velocity_error")
    text = page(tmp_path)
    assert "velocity_error 0.200 ± 0.141" in " ".join(table(text, "final-results")[0])
    assert text.index('alt="task/velocity_error') < text.index("<table")


def test_a_seed_that_is_counted_twice_is_pointed_out(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "copy")
    assert "have the same seed" in page(tmp_path)


def test_runs_that_were_refused_or_have_logged_nothing_are_listed(tmp_path):
    write_run(tmp_path / "starting", returns={}, status=None)
    (tmp_path / "refused").mkdir()
    (tmp_path / "refused" / layout.SUMMARY).write_text(Summary(status="failed").model_dump_json())
    rows = [row[:2] for row in table(page(tmp_path), "final-results")]
    assert rows == [["sac on pendulum", "0 of 1, 1 unfinished"], ["refused", "0 of 1, 1 failed"]]


def test_the_page_opens_with_each_tasks_return_on_both_axes_and_needs_no_script(tmp_path):
    write_run(tmp_path / "a", 1)
    write_run(tmp_path / "b", 2)
    write_run(tmp_path / "c", task="reach:make")
    text = page(tmp_path)
    assert text.index('class="large"') < text.index("<img") < text.index("<table")
    large = re.findall(r'class="large">.*? alt="(.*?)"', text)
    assert large == ["Return by environment steps", "Return by wall time"] * 2
    assert "The band is one sample standard deviation" in text
    assert "<script" not in text


def test_a_users_text_stays_text_in_labels_names_and_warnings(tmp_path):
    folder = tmp_path / "<b>sweep"
    write_run(folder / "<b>a", keys={"env.note": "<b>$\\oops{$"}, task="reach:make")
    write_run(folder / "b", keys={"env.note": "plain"}, task="reach:make")
    (write_run(folder / "<b>broken") / layout.CONFIG).write_text("")
    text = page(folder)
    assert "<b>" not in text
    assert "&lt;b&gt;broken is left out" in text
    assert table(text, "final-results")[0][0] == "env.note=<b>$\\oops{$"


def test_a_folder_name_that_is_not_utf8_does_not_end_the_report(tmp_path):
    write_run(tmp_path / "a")
    try:
        write_run(tmp_path / os.fsdecode(b"caf\xe9"), 2)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert [row[0] for row in table(page(tmp_path), "runs")] == ["a", "caf?"]


def test_runs_of_every_stored_format_are_reported_together(tmp_path):
    report.write([FORMATS / "1", FORMATS / "2"], tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert [row[0] for row in table(text, "runs")] == ["1/run", "2/run"]
    assert [row[0] for row in table(text, "final-results")] == ["max_iterations=20", "max_iterations=30"]


def test_one_run_is_reported_under_its_own_name_with_the_keys_that_were_set(tmp_path):
    text = page(write_run(tmp_path / "alone", 3, keys={"algo.gamma": 0.5}, score=7))
    assert table(text, "runs") == [
        ["alone", "pendulum (torch)", "sac", "3", "completed", "200", "100", "7.0 ± 99.0 over 10 episodes"]
    ]
    assert table(text, "settings") == [["algo.gamma", "0.5"], ["algo.seed", "3"]]
    assert "The band" not in text


def test_the_command_writes_into_the_folder_warns_on_stderr_and_can_keep_runs_separate(tmp_path):
    write_run(tmp_path / "a", 1)
    write_run(tmp_path / "b", 2)
    (write_run(tmp_path / "c", 3) / layout.SUMMARY).write_text("")
    done = mpstrain("report", tmp_path, "--separate")
    assert done.stdout == f"{tmp_path / 'report.html'}\n"
    assert "warning: c is left out" in done.stderr
    assert [row[0] for row in table((tmp_path / "report.html").read_text(), "final-results")] == ["a", "b"]
