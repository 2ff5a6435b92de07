"""What the real bash passes to a script's training program. No program is on its path, so none is run."""

import shutil
import subprocess

# bash calls this for each command that it cannot find. It notes the words in a file, and prints nothing.
_PRELUDE = r"""
command_not_found_handle() { printf '%s\0' "$@" $'\1' > "$NOTES/$BASHPID"; }
"""


def arguments_under_bash(text, program, folder):
    """The arguments after `program` in each command that has it. `folder` is a new one, for the script's droppings."""
    (folder / "notes").mkdir(parents=True)
    (folder / "script.sh").write_text(_PRELUDE + text)
    environment = {"PATH": str(folder / "notes"), "NOTES": str(folder / "notes")}
    command = [shutil.which("bash"), "--norc", "script.sh"]
    subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    launches = []
    for note in (folder / "notes").iterdir():
        words = note.read_text().split("\0")[:-2]
        names = [word.rpartition("/")[2] for word in words]
        if program in names:
            launches.append(tuple(words[names.index(program) + 1 :]))
    return launches
