"""Python packages for a sandbox that has no network."""

import importlib.metadata
import re


def folders_of(name):
    """Those of a package and of all that it needs, as they are installed here."""
    package = importlib.metadata.distribution(name)
    needed = [re.match(r"[\w.-]+", each)[0] for each in package.requires or () if ";" not in each]
    own = {package.locate_file(file.parts[0]) for file in package.files if file.parts[0] not in ("..", "__pycache__")}
    return own.union(*map(folders_of, needed))


def copy_packages(box, *names):
    packages = box.run_code("import site; print(site.getsitepackages()[0], end='')").stdout
    for path in set().union(*map(folders_of, names)):
        box.files.upload(path, f"{packages}/{path.name}", exclude=["tests"])
