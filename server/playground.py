"""Serves the playground's files, which hold no secret and load nothing from elsewhere."""

from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse

FOLDER = Path(__file__).with_name("static")
PAGES = {"/playground": FOLDER / "index.html"}
PAGES |= {f"/playground/{file.name}": file for file in FOLDER.iterdir() if file.suffix != ".html"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_playground(app: FastAPI) -> None:
    for path, file in PAGES.items():

        async def page(request: Request, file: Path = file) -> FileResponse:
            return FileResponse(file, headers=HEADERS)

        app.add_route(path, page, include_in_schema=False)
