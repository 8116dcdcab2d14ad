"""Self-contained HTML pages."""

import base64
import importlib.metadata
from pathlib import Path
from typing import Any

import jinja2

from sct.io.files import write_text


def write_page(path: Path, template: str, **content: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("sct.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    version = importlib.metadata.version("sct-jax")
    write_text(path, templates.get_template(template).render(version=version, **content))
