import subprocess

COMPLETION_SCRIPT = """
source "$0"
for line; do
    read -ra COMP_WORDS <<< "$line"
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMP_LINE=$line COMP_POINT=${#line} COMPREPLY=()
    "$(complete -p pulse | sed 's/.*-F \\([^ ]*\\).*/\\1/')"
    echo "${COMPREPLY[*]}"
done
"""


def test_bash_completes_commands_options_and_their_values(pulse, tmp_path, monkeypatch):
    monkeypatch.setenv("PULSE_HOME", str(tmp_path / "not/yet/made"))
    result = pulse("completion", "bash")
    assert result.stderr == ""
    (script := tmp_path / "pulse.bash").write_text(result.stdout)
    expected = {
        "pulse doc": "doctor",
        "pulse conversations exp": "export",
        "pulse events --fol": "--follow",
        "pulse service --manager l": "launchd",
    }
    completions = subprocess.check_output(["bash", "-c", COMPLETION_SCRIPT, script, *expected], text=True)
    assert completions.splitlines() == list(expected.values())
