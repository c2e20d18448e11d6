"""Scripts that complete ramet's commands and flags in a shell, made from the commands' help."""

import re
from collections.abc import Iterable, Mapping

SHELLS = ("bash", "zsh", "fish")

_BASH = """\
_ramet() {{
    local word="${{COMP_WORDS[COMP_CWORD]}}" words=""
    if [ "$COMP_CWORD" = 1 ]; then
        words="{commands} --help --version"
    else
        case "${{COMP_WORDS[COMP_CWORD-1]}}:${{COMP_WORDS[1]}}:$word" in
{cases}
        esac
    fi
    COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _ramet ramet"""


def script(shell: str, helps: Mapping[str, str], firsts: Mapping[str, Iterable[str]]) -> str:
    """`firsts` holds the words that may follow a command, beside files."""
    flags = {name: _flags(text) for name, text in helps.items()}
    if shell == "fish":
        lines = [f"complete -c ramet -n __fish_use_subcommand -f -a '{' '.join(helps)}'"]
        for name, own in flags.items():
            start = f"complete -c ramet -n '__fish_seen_subcommand_from {name}'"
            lines += [f"{start} -a '{' '.join(firsts[name])}'"] if name in firsts else []
            lines += [f"{start} -l {f[2:]}" + f" -x -a '{own[f]}'" * bool(own[f]) for f in own]
        return "\n".join(lines)
    cases = {
        f"{flag}:*": values for own in flags.values() for flag, values in own.items() if values
    }
    cases |= {f"*:{name}:-*": " ".join(own) for name, own in flags.items()}
    cases |= {f"{name}:{name}:*": " ".join(words) for name, words in firsts.items()}
    body = "\n".join(f'            {case}) words="{words}" ;;' for case, words in cases.items())
    start = "autoload -U +X bashcompinit && bashcompinit\n" * (shell == "zsh")
    return start + _BASH.format(commands=" ".join(helps), cases=body)


def _flags(help_: str) -> dict[str, str]:
    """Each flag, with the words that it takes where those are few."""
    found = re.findall(
        r"(?m)(?:^  |(?<=\w), (?=--no-))(--[\w.-]+)(?: \{?([\w.+-]+[|,][^\s}]+))?", help_
    )
    return {
        flag: " ".join(w for w in re.split("[|,]", words) if w.islower()) for flag, words in found
    }
