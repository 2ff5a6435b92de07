"""A restart with the flags of the first start: it resumes under --layerzero-requeue, and is otherwise stopped."""

import functools
import os
import shutil

import pytest

import layerzero_ckpt
from tests.formats.support import convert
from tests.megatron.hooks import use_settings
from tests.megatron.support import TRACKER, iterations
from tests.rigs.job import only_setup
from tests.rigs.runs import assert_exact_resume

REQUEUE = "--layerzero-requeue"
RECIPE = "--finetune --no-load-optim --no-load-rng --no-save-optim --no-save-rng"
STARTS_OVER = "holds iteration 3 of a run that this job does not continue"
ACCIDENTS = {
    "": STARTS_OVER,
    "--load {save}/../rnu": "rnu holds no checkpoint",
    "--load {empty}": STARTS_OVER,
    "--load {save} --finetune": STARTS_OVER,
    "--load {base} --finetune --no-load-optim": STARTS_OVER,
    "--load {export}": STARTS_OVER,
    "--load {empty} --pretrained-checkpoint {base}": STARTS_OVER,
    f"--load {{base}} --finetune {REQUEUE}": "This job has --finetune",
}


def files_of(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


@pytest.mark.parametrize("flags", ACCIDENTS)
def test_a_job_that_would_start_over_stops_before_its_first_step(megatron, unbroken, flags, tmp_path):
    base = unbroken("", 1).halfway
    save = shutil.copytree(base, tmp_path / "run")
    (tmp_path / "empty").mkdir()
    if "export" in flags:
        convert(save, tmp_path / "export.safetensors", "--to full")
    before = files_of(save)
    given = flags.format(save=save, base=base, empty=tmp_path / "empty", export=tmp_path / "export.safetensors")
    assert ACCIDENTS[flags] in megatron.refusal(f"--save {save} --save-interval 3 {given}", 1)
    assert files_of(save) == before


def test_nothing_is_fine_tuned_from_random_weights(megatron, tmp_path):
    flags = f"--save {tmp_path}/run --save-interval 3"
    assert "holds no checkpoint" in megatron.refusal(f"{flags} --load {tmp_path}/bsae", 1)
    assert "would train random weights" in megatron.refusal(f"{flags} --load {tmp_path}/run --finetune", 1)


def test_a_run_is_fine_tuned_into_another_folder_or_beside_a_release(megatron, unbroken, tmp_path):
    base = unbroken("", 1).halfway
    convert(base, tmp_path / "run", "--to megatron --release")
    for load, save in ((base, tmp_path / "next"), (tmp_path / "run", tmp_path / "run")):
        run = megatron.run(f"--load {load} --finetune --save {save} --save-interval 3", 1, hook=only_setup)
        assert run.start == 0


def test_dropping_the_optimizer_is_taken_as_meant_once_and_not_at_a_restart(megatron, unbroken, tmp_path):
    save = shutil.copytree(unbroken("", 1).halfway, tmp_path / "run")
    flags = f"--load {save} --save {save} --save-interval 1 --no-load-optim"
    assert megatron.run(f"{flags} --exit-interval 4", 1).steps == [4]
    assert f"add {REQUEUE}. To drop them once more, add --ckpt-step 4" in megatron.refusal(flags, 1)
    dropped = megatron.run(f"{flags} --ckpt-step 4", 1, hook=only_setup).state(4)
    assert not any(moment.any() for moment in dropped.get("exp_avg", {}).values())
    kept = megatron.run(f"{flags} {REQUEUE}", 1, hook=only_setup).state(4)
    assert all(moment.any() for moment in kept["exp_avg"].values())


def test_a_rewind_is_taken_as_meant_once_and_not_at_a_restart(megatron, unbroken, tmp_path):
    save = shutil.copytree(unbroken("", 1).root, tmp_path / "run")
    flags = f"--load {save} --save {save} --save-interval 1 --ckpt-step 3"
    assert megatron.run(f"{flags} --exit-interval 4", 1).steps == [4]
    assert "has already gone back to iteration 3" in megatron.refusal(flags, 1)
    assert megatron.run(f"{flags} {REQUEUE} --exit-interval 5", 1).steps == [5]
    assert megatron.run(f"{flags} {REQUEUE}", 1, hook=only_setup).start == 5
    (save / TRACKER).write_text("3")
    assert megatron.run(flags, 1, hook=only_setup).start == 3


NON_PERSISTENT = "--non-persistent-save-interval 1 --non-persistent-ckpt-type"


@pytest.mark.parametrize(
    "first_start",
    [
        f"--load {{base}} {RECIPE}",
        "--no-save-optim --no-save-rng",
        f"--load {{base}} {RECIPE} {NON_PERSISTENT} global",
        f"--load {{base}} {RECIPE} {NON_PERSISTENT} local --non-persistent-local-ckpt-dir {{local}}",
    ],
    ids=["recipe", "no load", "non-persistent", "local tier"],
)
def test_a_requeued_line_resumes_bit_for_bit(megatron, unbroken, first_start, tmp_path):
    first_start = first_start.format(base=unbroken("", 1).root, local=tmp_path / "local")
    whole = megatron.run(first_start.partition(NON_PERSISTENT)[0], 1)
    line = f"{first_start} {REQUEUE} --save {tmp_path / 'run'} --save-interval 2 --layerzero-keep-last 1"
    assert megatron.run(f"{line} --exit-interval 3", 1).steps == [1, 2, 3]
    assert_exact_resume(megatron.run(line, 1), whole)
    assert iterations(tmp_path / "run") == [6]


def test_a_requeued_line_resumes_no_run_from_another_base(megatron, unbroken, tmp_path):
    line = f"{RECIPE} {REQUEUE} --save {tmp_path / 'run'} --save-interval 2 --exit-interval 2"
    base = shutil.copytree(unbroken("", 1).halfway, tmp_path / "base")
    megatron.run(f"{line} --load {base}", 1)
    assert f"started from {base}" in megatron.refusal(f"{line} --load {unbroken('', 1).root}", 1)
    other = f"--pretrained-checkpoint {unbroken('', 1).root}"
    assert f"started from {base}" in megatron.refusal(f"{line} {other}", 1)
    shutil.rmtree(base / "iter_0000003")  # as the base's own run prunes it
    assert f"started from {base}" in megatron.refusal(f"{line} --load {unbroken('', 1).root}", 1)
    moved = base.rename(tmp_path / "moved")
    assert megatron.run(f"{line} --load {moved}", 1, hook=only_setup).start == 2


def test_a_line_with_a_base_resumes_no_run_from_scratch(megatron, unbroken, tmp_path):
    line = f"{REQUEUE} --save {tmp_path} --save-interval 1"
    for end in (1, 2):  # a resumed job hands the record on
        megatron.run(f"{line} --exit-interval {end}", 1)
        assert "started from scratch" in megatron.refusal(f"{line} --load {unbroken('', 1).root}", 1)
    assert megatron.run(f"{line} --load {tmp_path}", 1, hook=only_setup).start == 2


def test_a_line_that_loads_an_empty_folder_resumes(megatron, tmp_path):
    (tmp_path / "empty").mkdir()
    line = f"{REQUEUE} --load {tmp_path / 'empty'} --save {tmp_path / 'run'} --save-interval 2"
    megatron.run(f"{line} --exit-interval 2", 1)
    assert megatron.run(line, 1, hook=only_setup).start == 2


def record_no_origin(job):
    from layerzero_ckpt.megatron.job import current_job

    def forget():
        current_job().start = current_job().start._replace(origin=None)

    job.after_setup = forget


def test_a_run_whose_saves_record_no_origin_resumes(megatron, unbroken, tmp_path):
    line = f"{REQUEUE} --load {unbroken('', 1).root} --ckpt-step 3 {RECIPE} --save {tmp_path} --save-interval 1"
    megatron.run(f"{line} --exit-interval 4", 1, hook=record_no_origin)
    assert megatron.run(f"{line} --exit-interval 5", 1).steps == [5]
    assert layerzero_ckpt.open(tmp_path).metadata.origin is None


def test_a_base_at_a_url_is_told_from_another(megatron, unbroken, bucket, tmp_path):
    settings = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "NO_PROXY"))}
    hook = functools.partial(use_settings, settings=settings)
    megatron.run(f"--save '{bucket.url}' --save-interval 1 --exit-interval 1", 1, hook=hook)
    line = f"{RECIPE} {REQUEUE} --save {tmp_path} --save-interval 1"
    megatron.run(f"{line} --load '{bucket.url}' --exit-interval 2", 1, hook=hook)
    for other in (f"{bucket.url}2", unbroken("", 1).root):
        assert f"started from {bucket.url}" in megatron.refusal(f"{line} --load '{other}'", 1, hook=hook)
    assert megatron.run(f"{line} --load '{bucket.url}/' --exit-interval 3", 1, hook=hook).steps == [3]


def test_a_run_that_goes_on_in_a_new_folder_is_requeued_there(megatron, unbroken, tmp_path):
    first = f"--load {unbroken('', 1).root} --finetune --save {tmp_path / 'first'} --save-interval 1"
    megatron.run(f"{first} --exit-interval 2", 1)
    line = f"{REQUEUE} --load {tmp_path / 'first'} --ckpt-step 1 --save {tmp_path / 'next'} --save-interval 1"
    for end in (2, 3, 4):
        assert megatron.run(f"{line} --exit-interval {end}", 1).steps == [end]


def test_a_run_that_was_begun_without_the_flag_goes_on_with_what_it_has_saved(megatron, unbroken, tmp_path):
    line = f"--load {unbroken('', 1).root} {RECIPE} --save {tmp_path} --save-interval 2"
    megatron.run(f"{line} --exit-interval 2", 1)
    run = megatron.run(f"{line} {REQUEUE}", 1, hook=only_setup)
    assert run.start == 2 and "starts afresh this once" in run.log


def diverge_in_step_4(job):
    def poison(step):
        if step == 4:
            next(job.model[0].parameters()).data[0] = float("nan")

    job.after_step = poison


def test_a_run_does_not_resume_from_nan_unasked(megatron, unbroken, tmp_path):
    save = shutil.copytree(unbroken("", 1).halfway, tmp_path / "run")
    line = f"--load {save} --save {save} --save-interval 1"
    megatron.run(f"{line} --exit-interval 4", 1, hook=diverge_in_step_4)
    assert "iteration 3: use it with --ckpt-step 3" in megatron.refusal(f"{line} {REQUEUE}", 1)
    assert_exact_resume(megatron.run(f"{line} {REQUEUE} --ckpt-step 3", 1), unbroken("", 1).run)


@pytest.mark.parametrize(
    "first_start",
    [
        "",
        f"--load {{base}} {RECIPE}",
        "--load {base} --finetune --use-checkpoint-args",
        "--pretrained-checkpoint {base}",
    ],
    ids=["no load", "recipe", "the base's arguments", "pretrained"],
)
def test_a_requeued_line_goes_back_from_nan_once(megatron, unbroken, first_start, tmp_path):
    first_start = first_start.format(base=unbroken("", 1).root)
    whole = megatron.run(first_start, 1)
    line = f"{first_start} {REQUEUE} --save {tmp_path} --save-interval 2"
    megatron.run(f"{line} --exit-interval 4", 1, hook=diverge_in_step_4)
    assert "iteration 2: use it with --ckpt-step 2" in megatron.refusal(line, 1)
    line += " --ckpt-step 2"
    assert megatron.run(f"{line} --exit-interval 4", 1).steps == [3, 4]
    assert megatron.run(f"{line} --exit-interval 5", 1).steps == [5]
    assert_exact_resume(megatron.run(line, 1), whole, start=5)


@pytest.mark.parametrize("damaged", ["manifest.json", "model_*", "the folder"])
def test_a_requeued_line_goes_back_from_damage(megatron, unbroken, damaged, tmp_path):
    line = f"--load {unbroken('', 1).root} {RECIPE} {REQUEUE} --save {tmp_path} --save-interval 2 --exit-interval 4"
    megatron.run(line, 1)
    if damaged == "the folder":
        shutil.rmtree(tmp_path / "iter_0000004")
    else:
        os.truncate(next((tmp_path / "iter_0000004").glob(damaged)), 10)
    assert "with --ckpt-step" in megatron.refusal(line, 1)
    assert megatron.run(f"{line} --ckpt-step 2", 1).steps == [3, 4]
    assert megatron.run(f"{line} --ckpt-step 2", 1, hook=only_setup).start == 4


@pytest.mark.parametrize("base_flag", ["--finetune --load", "--load {save} --pretrained-checkpoint"])
def test_the_step_of_the_base_takes_no_restart_back(megatron, unbroken, base_flag, tmp_path):
    base = f"{base_flag.format(save=tmp_path)} {unbroken('', 1).root}"
    line = f"{base} {REQUEUE} --save {tmp_path} --save-interval 1"
    assert megatron.run(f"{line} --ckpt-step 3 --exit-interval 2", 1).steps == [1, 2]
    assert megatron.run(f"{line} --ckpt-step 3 --exit-interval 4", 1).steps == [3, 4]
    assert megatron.run(f"{line} --ckpt-step 3", 1, hook=only_setup).start == 4
    assert megatron.run(f"{line} --ckpt-step 2", 1, hook=only_setup).start == 2


def test_a_new_step_that_both_the_base_and_the_run_have_is_not_guessed(megatron, unbroken, tmp_path):
    line = f"--load {unbroken('', 1).halfway} {RECIPE} {REQUEUE} --save {tmp_path} --save-interval 1"
    megatron.run(f"{line} --exit-interval 4", 1)
    assert "name the folder of --save in --load" in megatron.refusal(f"{line} --ckpt-step 3", 1)
    assert megatron.run(f"{line} --ckpt-step 3 --load {tmp_path}", 1, hook=only_setup).start == 3
