import httpx2

from skillyard import Context, Retry, SkillError

TIMEOUT = httpx2.Timeout(10, connect=3)


def run(ctx: Context, project: str, message: str) -> dict[str, str]:
    ctx.require("notification.send")
    notification = {"id": ctx.call_id, "project": project, "message": message}
    # The address is the operator's secret and never an argument, so a model cannot choose it.
    if url := ctx.secret("PROJECT_WEBHOOK_URL"):
        _post(url, notification)
        return {"id": ctx.call_id, "delivered_to": "webhook"}
    ctx.call("outbox", add=notification)
    return {"id": ctx.call_id, "delivered_to": "outbox"}


def _post(url: str, notification: dict[str, str]) -> None:
    """Only what proves that nothing was delivered is caught.

    A lost reply, a redirect or a 5xx may come after the message went out. Those escape as exceptions,
    which for a `once` skill means `outcome_unknown`: it is not sent again until a person has looked.
    """
    try:
        reply = httpx2.post(url, json=notification, timeout=TIMEOUT)
    except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
        raise Retry("The webhook could not be reached.") from error
    except (httpx2.InvalidURL, httpx2.UnsupportedProtocol):
        raise SkillError(
            "Nothing was sent: the operator must set PROJECT_WEBHOOK_URL to an HTTP URL."
        ) from None
    if reply.status_code == httpx2.codes.TOO_MANY_REQUESTS:
        wait = reply.headers.get("Retry-After", "")
        raise Retry("The webhook asked us to wait.", after=int(wait) if wait.isdecimal() else None)
    if reply.is_client_error:
        raise SkillError(f"Nothing was sent: the webhook refused it with HTTP {reply.status_code}.")
    reply.raise_for_status()
