"""Self-contained HTML pages. Every value is escaped, and every image is inside the page."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from unrender import __version__


def data_url(content: bytes, kind: str) -> str:
    """An encoded file, such as ``data_url(gif_bytes, "image/gif")``, as the value of a ``src``."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def inline(image: Image.Image, format: str = "png", **options: Any) -> str:
    """An image as the value of a ``src``. The options are those of Pillow's ``save``."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return data_url(buffer.getvalue(), f"image/{format}")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unrender"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["inline"] = inline
    environment.globals["version"] = __version__
    return environment


def write(path: Path, template: str, **values: Any) -> None:
    """Fill in ``unrender/templates/<template>``. It is streamed, so values may be generators."""
    page = _environment().get_template(template).stream(values)
    page.dump(str(path), "utf-8", errors="replace")
