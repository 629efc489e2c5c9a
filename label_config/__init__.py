"""The labeling templates of the pair project."""

from importlib.resources import files


def load_template(*, picker: bool = False) -> str:
    """Load the pairwise template. With `picker`, it also has a class list and a name field."""
    return load_template_part("pairwise_with_picker" if picker else "pairwise")


def load_template_part(name: str) -> str:
    """Load the file `name`.xml of this package."""
    return files(__name__).joinpath(f"{name}.xml").read_text(encoding="utf-8")
