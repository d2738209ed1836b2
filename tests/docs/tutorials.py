"""Runs a tutorial's commands as they are written, but for those that install something."""

import re
import sys
from pathlib import Path

from tests.programs import environment
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import run


def follow(name, folder, functions, variables=None):
    """`functions` is shell code that comes first, and makes the commands small. Returns what they print."""
    for part in ("docs", "trainer"):
        (folder / part).symlink_to(REPOSITORY / part)
    script = ["set -eu", functions]
    for section in (REPOSITORY / f"docs/tutorials/{name}.md").read_text().split("\n## "):
        for before, language, code in re.findall(r"(?s)(.*?)```(\w+)\n(.*?)```", section):
            if language == "python":
                script.append(f"cat > {re.search(r'Save this as `(.*?)`', before)[1]} <<'END'\n{code}END")
            elif not section.startswith("Install"):
                script.append(code)
    variables = environment(variables)
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    return run("bash", "-c", "\n".join(script), cwd=folder, env=variables).stdout
