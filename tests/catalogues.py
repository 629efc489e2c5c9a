from tests.offline import make_pattern_image


def write_catalogue(directory, kinds):
    """Write classes.csv and return its path. `kinds` maps names to a photo's pattern or None."""
    lines = ["name,image"]
    for name, kind in kinds.items():
        if kind is not None:
            make_pattern_image(kind, 9999).save(directory / f"reference {kind}.png")
        lines.append(f"{name}," if kind is None else f"{name},reference {kind}.png")
    (directory / "classes.csv").write_text("\n".join(lines))
    return directory / "classes.csv"
