"""The values of the secrets that a skill declares, read afresh for each attempt so that they can rotate."""

import os
from pathlib import Path

from skillyard.manifest.runtimes.execute import Execute
from skillyard_worker.isolation.jobs import MissingSecret

_PREFIX = "SKILLYARD_SECRET_"


def read_secrets(execute: Execute, folder: Path | None) -> dict[str, str]:
    """An optional secret that is not set is empty."""
    values = {name: _read(name, folder) for name in (*execute.secrets, *execute.optional_secrets)}
    for name in execute.secrets:
        if not values[name]:
            raise MissingSecret(
                f"The secret {name} is not set on this worker. "
                f"Set {_PREFIX}{name}, or put a file named {name} in the folder SKILLYARD_SECRETS_DIR."
            )
    return values


def _read(name: str, folder: Path | None) -> str:
    if (value := os.environ.get(_PREFIX + name, "")) or folder is None:
        return value
    try:
        # Editors and `echo` end a file with a newline, which is no part of the secret.
        return (folder / name).read_text(encoding="utf-8-sig").rstrip("\n")
    except FileNotFoundError:
        return ""
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise MissingSecret(
            f"The file of the secret {name} cannot be read on this worker: {cause}."
        ) from None
