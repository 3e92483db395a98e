"""The console's files. They hold no data, so they need no token."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

FOLDER = Path(__file__).parents[1] / "console"
PATHS = ("/", "/docs", "/console")
# A browser must ask each time, or after an upgrade it would mix old modules with new.
_REVALIDATE = {"Cache-Control": "no-cache"}


class _Files(StaticFiles):
    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        response = super().file_response(*arguments, **keywords)
        response.headers.update(_REVALIDATE)
        return response


def add_console(app: FastAPI) -> None:
    app.mount("/console", _Files(directory=FOLDER))

    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return FileResponse(FOLDER / "index.html", headers=_REVALIDATE)

    @app.get("/docs", include_in_schema=False)
    async def reference() -> Response:
        return RedirectResponse("./#/api")
