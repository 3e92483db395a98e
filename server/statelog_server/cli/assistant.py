"""The command that a coding assistant starts."""

import typer

from statelog import History
from statelog_schemas.errors import SetupError
from statelog_server.cli.common import DEFAULT_URL, TokenOption, UrlOption

# An assistant gives up on a tool long before a person would.
TIMEOUT_SECONDS = 50

app = typer.Typer()


@app.command()
def mcp(url: UrlOption = DEFAULT_URL, token: TokenOption = None) -> None:
    """Let a coding assistant investigate, over MCP on standard input and output. It only reads."""
    try:
        from statelog_server.assistant.server import build
    except ModuleNotFoundError as error:
        raise SetupError(
            f"This command needs the mcp extra ({error.name} is missing). "
            'Install it from a checkout of statelog with: pip install ".[mcp]"'
        ) from None
    with History(url, token, timeout_seconds=TIMEOUT_SECONDS) as history:
        build(history).run("stdio")
