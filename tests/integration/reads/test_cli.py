"""The commands that read, list and search."""

import sys

import pytest

from settleq.cli.main import main
from tests.integration.reads.sample_files import FILES
from tests.support.git import run_git


@pytest.fixture
def run_command(home, monkeypatch, capsysbinary):
    """A function that runs a command on `app`, and returns its output as bytes and its notices."""

    def run_on_workspace(command, *arguments, expected_status=0, is_terminal=False):
        argv = ["settleq", command, "--home", str(home), "app", *arguments]
        monkeypatch.setattr(sys, "argv", argv)
        monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
        with pytest.raises(SystemExit) as exit_info:
            main()
        output, notices = capsysbinary.readouterr()
        assert exit_info.value.code == expected_status, notices
        return output, notices.decode()

    return run_on_workspace


@pytest.mark.parametrize(
    "path", ["text/latin1.c", "text/utf16.txt", "opaque/image", "opaque/large.txt"]
)
def test_read_writes_exact_bytes_when_piped(run_command, path):
    assert run_command("read", f"./{path}") == (
        content if isinstance(content := FILES[path], bytes) else content.encode(),
        "",
    )


def test_read_escapes_bytes_when_output_is_terminal(run_command):
    output, notices = run_command("read", "text/latin1.c", is_terminal=True)
    assert output == b"// caf\\xe9\nint limit = 1;\n"
    assert "not UTF-8" in notices
    assert run_command("read", "text/utf16.txt", is_terminal=True) == ("wide é\n".encode(), "")


def test_read_prints_symlink_target_and_refuses_binary_file_on_terminal(run_command):
    output, notices = run_command("read", "opaque/link")
    assert (output, "symlink" in notices) == (b"../lib", True)
    assert "binary" in run_command("read", "opaque/image", expected_status=1, is_terminal=True)[1]


def test_list_prints_tree_id_apart_from_entries(run_command, repository):
    output, notices = run_command("list", "./lib/deep/")
    assert output.split()[1:] == [b"file", b"lib/deep/c.py"]
    assert run_git(repository, "rev-parse", "HEAD:lib/deep") in notices


def test_glob_prints_paths_or_hint(run_command):
    assert run_command("glob", "./*.py", ".") == (b"setup.py\n", "")
    output, notices = run_command("glob", "*.ts")
    assert (output, "'**/*.ts'" in notices) == (b"", True)


def test_grep_prints_what_git_grep_prints(run_command, repository):
    for options, git_options in [((), ()), (("-C", "1"), ("-C1",)), (("-l",), ("-l",))]:
        expected = run_git(repository, "grep", "-n", *git_options, "needle", "--", "lib/*.py")
        output = run_command("grep", "needle", "./lib/", "--glob", "*.py", *options)
        assert output == (f"{expected}\n".encode(), "")


def test_grep_escapes_control_characters(run_command):
    output, _ = run_command("grep", "2J", "text")
    assert output.decode().removesuffix("\n").isprintable()


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_grep_reports_skipped_and_truncated(run_command, options):
    _, notices = run_command("grep", "needle", *options)
    assert "'opaque/image' (binary)" in notices
    assert "Long lines are truncated" in notices
    assert "after 500 matches" in run_command("grep", "line", *options)[1]
