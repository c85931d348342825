"""`console`."""

from pathlib import Path

import typer

from skillyard.cli.options import AsJson, Home, print_json

app = typer.Typer()


@app.command()
def console(as_json: AsJson = False, home: Home = None) -> None:
    """Print a link that signs a browser in to the console, as your key. It works once."""
    link = sign_in_link(home=home)
    if as_json:
        print_json({"url": link})
    else:
        print(link)


def sign_in_link(url: str | None = None, api_key: str | None = None, *, home: Path | None = None) -> str:
    from skillyard.client import Client
    from skillyard.client.address import locate

    server, api_key = locate(url, api_key, home)
    with Client(str(server), api_key) as client:
        return f"{str(server).rstrip('/')}{client.send('POST', '/v1/console-links')['path']}"
