import smtplib
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email.headerregistry import Address
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BaseModel, Field

from skillyard import Context, Retry, SkillError, skill

TIMEOUT_SECONDS = 5
ONE_ADDRESS = r"^[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+$"


class Sent(BaseModel):
    message_id: str


@skill(
    version="1.0.0",
    effects="once",
    allowed_actions=["email.send"],
    secrets=["SMTP_URL", "SMTP_FROM"],
    optional_secrets=["SMTP_USER", "SMTP_PASSWORD"],
    owner="shop-team",
    category="orders",
)
def send_email(
    ctx: Context,
    to: Annotated[str, Field(max_length=254, pattern=ONE_ADDRESS, description="One address, with no name.")],
    subject: Annotated[str, Field(min_length=1, max_length=200, description="One line.")],
    body: Annotated[str, Field(max_length=100_000, description="Plain text.")],
) -> Sent:
    """Send a plain-text e-mail to one address, as in "write to ada.berg@example.com that we are late".
    Not for attachments or mailing lists. A sent message cannot be taken back.
    """
    # "=?" starts an encoded word, in which a line break can be smuggled past this check.
    if subject.splitlines() != [subject] or "\0" in subject or "=?" in subject:
        raise SkillError("Nothing was sent. The subject must be one line, without the characters =?.")
    sender = ctx.secret("SMTP_FROM")
    message = EmailMessage(SMTP.clone(cte_type="7bit"))
    message["From"], message["To"], message["Subject"] = sender, Address(addr_spec=to), subject
    message["Date"], message["Message-ID"] = formatdate(), f"<{ctx.call_id}@skillyard.invalid>"
    message.set_content(body)

    with _refusals(before_data=True):
        server = _connect(ctx)
    with closing(server):
        with _refusals(before_data=True):
            _expect(server.mail(sender))
            _expect(server.rcpt(to))
        with _refusals(before_data=False):
            _expect(server.data(message.as_bytes()))
        with suppress(OSError):  # it has the message
            server.quit()
    return Sent(message_id=message["Message-ID"])


def _connect(ctx: Context) -> smtplib.SMTP:
    url = urlsplit(ctx.secret("SMTP_URL"))
    if url.scheme not in ("smtp", "smtps") or not url.hostname:
        raise SkillError("Nothing was sent: the operator must set SMTP_URL to smtp://HOST or smtps://HOST.")
    options = {"timeout": TIMEOUT_SECONDS, "local_hostname": "localhost"}
    if url.scheme == "smtps":
        server = smtplib.SMTP_SSL(
            url.hostname, url.port or 465, context=ssl.create_default_context(), **options
        )
    else:
        server = smtplib.SMTP(url.hostname, url.port or 587, **options)
        if url.hostname not in ("localhost", "127.0.0.1", "::1"):
            server.starttls(context=ssl.create_default_context())
    server.ehlo_or_helo_if_needed()
    if user := ctx.secret("SMTP_USER"):
        server.login(user, ctx.secret("SMTP_PASSWORD"))
    return server


def _expect(reply: tuple[int, bytes]) -> None:
    if reply[0] // 100 != 2:
        raise smtplib.SMTPResponseException(*reply)


@contextmanager
def _refusals(*, before_data: bool) -> Iterator[None]:
    """Only what proves that nothing was sent is caught. A reply lost after the data leaves the outcome unknown."""
    try:
        yield
    except OSError as error:
        code = getattr(error, "smtp_code", 0)
        if 500 <= code < 600:
            raise SkillError(f"Nothing was sent: the mail server refused it with {code}.") from error
        if 400 <= code < 500 or before_data:
            raise Retry(f"The mail server did not take it ({code or type(error).__name__}).") from error
        raise
