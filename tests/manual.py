"""Read the commands on a page of the manual, and the output that it shows for them."""

import re
import shlex


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)


def commands_on(path):
    """Each command, with the output that is shown for it or None."""
    for language, block in re.findall(r"```(sh|console)\n(.*?)```", path.read_text(), re.DOTALL):
        if language == "console":
            yield from re.findall(r"\$ ckptfix (.*)\n((?:(?!\$ ).*\n)*)", block)
        else:
            yield from ((line, None) for line in re.findall(r"^ckptfix (.*)", block, re.MULTILINE))


def needs_a_server(line):
    """An engine, or the Hub. test_serve, test_probe and test_hub have stand-ins for those."""
    needs_engine = line.startswith(("serve", "trial")) and "--dry-run" not in line
    return needs_engine or bool(re.search(r"http://| org/", line))


def assert_shows(shown, printed):
    """A line of three dots stands for any lines."""
    excerpts = re.split(r"^\.\.\.\n", shown, flags=re.MULTILINE)
    assert re.fullmatch(".*".join(map(re.escape, excerpts)), printed, re.DOTALL), printed


def assert_runs_as_shown(line, shown, run):
    done = run(*shlex.split(line, comments=True))
    fails = "# exits 1" in line or (shown or "").startswith(("FAILED", "REFUSED"))
    assert done.returncode == fails, (line, done.stdout, done.stderr)
    if shown is not None:
        assert_shows(shown, done.stdout)
