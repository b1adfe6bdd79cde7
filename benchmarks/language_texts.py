"""Text of two domains. No setting of zoo was chosen on the licences."""

from pathlib import Path
from pydoc_data.topics import topics

LICENCES = ("Apache-2.0", "Artistic", "CC0-1.0", "GFDL-1.3", "GPL-3", "MPL-2.0")


def licences():
    texts = (Path("/usr/share/common-licenses", name).read_text() for name in LICENCES)
    return "\n\n".join(" ".join(text.split())[:5000] for text in texts)


def documentation():
    return "\n\n".join(text[:1000] for text in topics.values())
