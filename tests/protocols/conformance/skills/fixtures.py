"""The tools that the conformance suite calls, as ordinary skills."""

import io
import time
import wave
from base64 import b64decode

from skillyard import Audio, Content, Context, File, Image, SkillError, skill

PIXEL = b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)

fixture = skill(version="1.0.0", effects="none")


@fixture
def test_simple_text() -> str:
    """Gives some text."""
    return "This is a simple text response for testing."


@fixture
def test_image_content() -> Image:
    """Gives one pixel."""
    return Image(PIXEL, "image/png")


@fixture
def test_audio_content() -> Audio:
    """Gives a moment of silence."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16))
    return Audio(file.getvalue(), "audio/wav")


@fixture
def test_embedded_resource() -> File:
    """Gives a document."""
    return File("This is an embedded resource content.", "text/plain", "test://embedded-resource")


@fixture
def test_multiple_content_types() -> Content:
    """Gives text, an image and a document."""
    document = File('{"test":"data","value":123}', "application/json", "test://mixed-content-resource")
    return Content("Multiple content types test:", Image(PIXEL, "image/png"), document)


@fixture
def test_error_handling() -> None:
    """Always fails."""
    raise SkillError("This tool intentionally returns an error for testing")


@fixture
def test_tool_with_progress(ctx: Context) -> str:
    """Reports its progress three times."""
    for done in (0, 50, 100):
        ctx.progress(done, 100)
        time.sleep(0.5)  # a worker passes on five reports a second at most
    return "Done."
