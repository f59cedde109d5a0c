"""The skill that teaches an agent the command line, and its installer."""

import hashlib
import re
from importlib.resources import files
from pathlib import Path

from sandyard.client.sending import local_errors
from sandyard.model.errors import ErrorCode, SandyardError

FOLDERS = {"claude": ".claude/skills", "codex": ".agents/skills"}


def pages() -> dict[str, str]:
    root = files(__package__)
    references = {f"references/{page.name}": page for page in (root / "references").iterdir()}
    return {name: page.read_text("utf-8") for name, page in ({"SKILL.md": root / "SKILL.md"} | references).items()}


def _stamp(text: str) -> str:
    return f"\n<!-- as shipped with sandyard: {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def _is_as_shipped(path: Path) -> bool:
    """Return whether a page is as some version shipped it, apart from line endings that an editor changed."""
    found = re.fullmatch(r"(.*)(\n<!-- as shipped [^\n]*\n)", path.read_text("utf-8-sig", "replace"), re.DOTALL)
    return bool(found and found[2] == _stamp(found[1]))


def install(skills: Path, *, force: bool) -> Path:
    """Install the skill. Keep any page that is not ours, and refuse to replace an edited one unless forced."""
    folder, shipped = skills / "sandyard", pages()
    with local_errors(folder):
        changed = [name for name in shipped if (folder / name).exists() and not _is_as_shipped(folder / name)]
        if changed and not force:
            message = f"{folder / changed[0]} has been changed, so nothing was installed; --force replaces it"
            raise SandyardError(ErrorCode.CONFLICT, "skill_changed", message)
        (folder / "references").mkdir(parents=True, exist_ok=True)
        for name, text in shipped.items():
            (folder / name).write_text(text + _stamp(text), "utf-8")
    return folder
