"""A script is read as bash would run it, or is said to be uncertain."""

import pytest

from layerzero_ckpt.recipes.launches import launches_in
from layerzero_ckpt.recipes.report import examine
from tests.rigs.bash import arguments_under_bash

START = "torchrun pretrain_gpt.py"
CERTAIN = {
    "strings": f'A="--a 1 \\\n  --b\n"\nB="\n $A \\\n  ${{A}}x é $A"\n{START} $B "$A" \'$A\' a\\ b "" "\\$A \\n"',
    "appending": f'A=--a\nA+=" --b"\nexport A="$A --c" B=1\n{START} $A $B',
    "arrays": f'A=(--a "1 2" # no word\n --b)\nA+=(--c)\nE=()\n{START} "${{A[@]}}" ${{A[*]}} ${{A[1]}} "${{E[@]}}" $A',
    "arithmetic": f"N=8\nT=2\n{START} $(($N*4/T/2)) $((N - T - 1)) $(( (N + T) % 4 + 2 * 3 ))",
    "defaults": f"E=\nS=s\n{START} ${{U:-1}} ${{E:-2}} ${{E-3}} ${{S:-4}} ${{S:+--on}} ${{U:+no}}",
    "nested_defaults": f"S=s\n{START} ${{U:-$S}} ${{V:=5}} $V",
    "unset": f'A=1\nunset A\n{START} --a $A "$@" $1',
    "branches": f"""
        N=2
        if [ "$N" = 1 ]; then A=one; elif [[ $N -gt 1 ]]; then A=more; else A=none; fi
        if [ -z "$U" ] && [ $N != 3 ]; then B=yes; fi
        [ -n "$U" ] && C=set || C=unset
        {START} $A $B $C
    """,
    "function": f'A=outer\nf() {{ local A=inner; B=$1$A; }}\nf x\ng() {{ {START} "$@" $A $B; }}\ng --a "b c"',
    "subshell": f"A=1\n(A=2)\nA=3 | tee\nA=4 env\n{START} $A",
    "redirections": f"nohup {START} --a > log 2>&1 --b",
    "comment_ends_the_command": f"{START} --a \\\n# --b \\\n --c",
    "exit": f"{START} --a\nexit\n{START} --b",
    "continued_last_line": f"{START} --a \\\n",
    "echo": f"echo {START} --a\npython -m torch.distributed.run -m patches ./pretrain_gpt.py --b",
}
UNCERTAIN = {
    "substitution": f"A=$(cat flags)\n{START} --bf16 $A",
    "backquotes": f"{START} --hidden-size `cat size`",
    "second_value": f"{START} --save out $(cat flags)",
    "branch": f'A=--bf16\nif [ -d x ]; then A="$A --fp8-param-gather"; fi\n{START} $A',
    "and": f"grep -q x y && A=--fp8-param-gather\n{START} $A",
    "case": f"case $(hostname) in a) A=--a;; *) A=--b;; esac\n{START} $A",
    "loop": f"A=--a\nB=--a\nfor i in 1 2; do B=$A; A=--b; done\n{START} $B",
    "loop_variable": f"for A in --a --b; do {START} $A; done",
    "read": f"A=--a\nread A\n{START} $A",
    "counter": f"N=1\n((N++))\n{START} --num-layers $N",
    "replacement": f"A=--a\n{START} ${{A/a/b}}",
    "braces": f"{START} --no-load-{{optim,rng}}",
    "source": f"source absent.sh\n{START} --a",
    "sources_itself": f"source train.sh\n{START} --a",
    "eval": f'eval "$(cat settings)"\n{START} --a',
    "eval_of_the_command": f"eval {START} --a",
    "inner_shell": f'srun bash -c "{START} --a"',
    "here_document": f"ssh node <<END\n{START} --a\nEND",
    "needs_an_argument": f'if [ "$1" = train ]; then {START} --a; fi',
    "separator": f"IFS=,\nA=--a,--b\n{START} $A",
    "syntax_error": f"if true\n{START} --a",
}


def write(folder, text):
    (folder / "train.sh").write_text(text)
    return folder / "train.sh"


@pytest.mark.parametrize("case", CERTAIN)
def test_the_words_are_those_that_bash_passes(case, tmp_path):
    (expected,) = arguments_under_bash(CERTAIN[case], "pretrain_gpt.py", tmp_path / "bash")
    (launch,) = launches_in(write(tmp_path, CERTAIN[case]), {})
    assert launch.words == expected


@pytest.mark.parametrize("case", UNCERTAIN)
def test_what_only_a_run_can_tell_is_not_guessed(case, tmp_path):
    (finding,) = examine(write(tmp_path, UNCERTAIN[case]), {})
    assert finding.accepted.answer is None
    assert finding.exports.answer is None
    assert "cannot be read with certainty" in finding.accepted.reason


def test_a_blank_after_a_backslash_ends_the_command_as_in_bash(tmp_path):
    (launch,) = launches_in(write(tmp_path, f"{START} --a \\ \n --b"), {})
    assert launch.words == ("--a",)


def test_the_reason_names_the_line(tmp_path):
    (finding,) = examine(write(tmp_path, f'A="--bf16 \\\n $(cat flags)"\n\n{START} $A'), {})
    assert "--bf16 depends on what line 2 gives" in finding.accepted.reason


def test_a_value_that_decides_nothing_may_be_unknown(tmp_path):
    text = "N=$(wc -l < hosts)\nH=<your host>\ntorchrun --nnodes $N --master-addr $H pretrain_gpt.py --save run_$N"
    (finding,) = examine(write(tmp_path, text), {})
    assert finding.accepted.answer is True


def test_each_launch_that_may_happen_is_found(tmp_path):
    launches = launches_in(write(tmp_path, f"if [ -d x ]; then {START} --a; exit; fi\n{START} --b"), {})
    assert [launch.words for launch in launches] == [("--a",), ("--b",)]


def test_variables_come_from_the_environment_and_from_sourced_files(tmp_path):
    (tmp_path / "common.sh").write_text("A=--a")
    script = write(tmp_path, f"source /usr/local/Ascend/cann/set_env.sh\n. ./common.sh\n{START} $A $B $C")
    (launch,) = launches_in(script, {"B": "--b"})
    assert (launch.words, launch.unset) == (("--a", "--b"), ("C",))


def test_nothing_in_a_script_is_run(tmp_path):
    examine(write(tmp_path, f"A=$(touch {tmp_path}/a)\ntouch {tmp_path}/b\n{START} > {tmp_path}/c"), {})
    assert [file.name for file in tmp_path.iterdir()] == ["train.sh"]
