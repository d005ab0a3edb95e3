"""Serves the status page at /.

The page is three static files, with no build step and no dependencies:

- index.html has the layout, and a template for each kind of row.
- page.css has the style.
- page.js polls /overview once a second, and draws the charts, the nodes and the latest requests. Its chat box calls
  /v1/chat/completions like any other client.

The style and the script are inlined into one response. Its Content-Security-Policy names them by their hashes, so the
browser loads and runs nothing else. The page itself needs no API key, but /overview does if the router has one.
"""

import base64
import hashlib
from importlib.resources import files

from aiohttp import web


async def serve_page(request: web.Request) -> web.Response:
    html, style, script = (
        files(__name__).joinpath(name).read_text("utf-8") for name in ("index.html", "page.css", "page.js")
    )
    html = html.replace('<link rel="stylesheet" href="page.css">', f"<style>{style}</style>")
    html = html.replace('<script src="page.js"></script>', f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return web.Response(text=html, content_type="text/html", headers={"Content-Security-Policy": policy})


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
