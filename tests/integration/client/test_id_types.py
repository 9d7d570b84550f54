import re
import subprocess
import sys
from itertools import product

ID_TYPES = ["RepositoryId", "WorkspaceId", "EpisodeId", "SessionId", "WorkerId", "TaskId"]


def test_type_checker_rejects_mixed_id_types(tmp_path):
    lines = {f"from settleq import Client, Labels, {', '.join(ID_TYPES)}": False}
    for actual, expected in product(ID_TYPES, ID_TYPES):
        lines[f"{actual}_as_{expected}: {expected} = {actual}('x')"] = actual != expected
    for name in ID_TYPES:
        lines[f"Client().transition({name}('w'), EpisodeId('e'), 'open')"] = name != "WorkspaceId"
        lines[f"Client().episode(WorkspaceId('w'), {name}('e'))"] = name != "EpisodeId"
        lines[f"Labels(task={name}('t'))"] = name != "TaskId"
    (tmp_path / "mixed.py").write_text("\n".join(lines))
    # Only the client's types matter, and these libraries would take most of the time.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-sqlalchemy.*,pygit2.*,redis.*,rq.*,settleq.worker.*,settleq.git.*,settleq.owner.mover]\n"
        "follow_imports = skip\n"
    )
    mypy = [sys.executable, "-m", "mypy", "--follow-imports=silent", "mixed.py"]
    output = subprocess.run(mypy, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = re.findall(r"mixed.py:(\d+): error: .*(?:incompatible type|Incompatible type)", output)
    assert list(map(int, errors)) == [
        line_number for line_number, is_invalid in enumerate(lines.values(), 1) if is_invalid
    ], output
