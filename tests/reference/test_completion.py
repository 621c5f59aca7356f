"""`graft completion`, in the shells themselves."""

import re
import subprocess

import pytest

# Each prints what the script in $SCRIPT offers at the end of $LINE.
SHELLS = {
    "bash": (
        'eval "$SCRIPT"; read -ra COMP_WORDS <<<"$LINE"; [[ $LINE == *" " ]] && COMP_WORDS+=("");'
        'COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _graft; printf "%s\\n" "${COMPREPLY[@]}"'
    ),
    "zsh": (
        'eval "$SCRIPT"; [[ -n $_comps[graft] ]] || exit; words=(${=LINE});'
        '[[ $LINE == *" " ]] && words+=(""); COMP_WORDS=("${words[@]}");'
        'COMP_CWORD=$((${#words} - 1)); compgen -F _graft -- "${words[-1]}" | tr " " "\\n" |'
        'grep -e "^${words[-1]}"'
    ),
    "fish": 'echo "$SCRIPT" | source; complete -C "$LINE" | string replace -r "\\t.*" ""',
}


@pytest.mark.parametrize("shell", SHELLS)
def test_commands_flags_and_choices(graft, tmp_path, shell):
    script = graft("completion", shell).stdout

    def offers(line):
        variables = {"SCRIPT": script, "LINE": line, "HOME": tmp_path, "PATH": "/usr/bin:/bin"}
        command = [shell, "-c", SHELLS[shell]]
        output = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        return set(output.stdout.split())

    assert offers("graft e") == {"eval", "export"}
    assert offers("graft train m d --schedule ") == {"cosine", "linear", "constant"}
    assert offers("graft export m --format gg") == {"gguf", "gguf-adapter"}
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", graft("serve", "--help").stdout, re.MULTILINE)
    assert offers("graft serve m --") - {"--help"} == set(listed)


def test_another_shell_is_refused(graft):
    assert "bash, fish or zsh" in graft("completion", "tcsh", status=2).stderr
