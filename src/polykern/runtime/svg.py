"""What the pictures of graphs and profiles are written with."""


def tag(name: str, content: str = "", **attributes: object) -> str:
    """An element. Its content and attributes are markup, so escape users' text first."""
    listed = "".join(f' {key.replace("_", "-")}="{value}"' for key, value in attributes.items())
    return f"<{name}{listed}>{content}</{name}>"
