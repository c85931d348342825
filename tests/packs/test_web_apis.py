import json
import socket
from base64 import b64encode

import httpx2
import pytest

from skillyard import Retry, SkillError
from support.packs import context, load, open_meteo, web_api


def notify(url):
    send = load("meetings", "send_project_notification/run.py").run
    return send(context(PROJECT_WEBHOOK_URL=url), project="Atlas", message="评审 moved")


def weather(url, **arguments):
    get = load("travel", "get_weather/run.py").run
    return get(context(OPEN_METEO_URL=url, OPEN_METEO_GEOCODING_URL=url), **arguments)


def test_a_notification_is_posted_to_the_operators_webhook():
    with web_api(lambda received: (200, {})) as hook:
        assert notify(hook.url)["delivered_to"] == "webhook"
    assert [json.loads(each.body) for each in hook.received] == [
        {"id": "call-1", "project": "Atlas", "message": "评审 moved"}
    ]


def test_a_refused_connection_is_safe_to_retry():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(Retry):
            notify(f"http://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize(
    ("reply", "raised"),
    [
        ((429, {}, {"Retry-After": "7"}), Retry),
        ((404, {}), SkillError),
        ((502, {}), httpx2.HTTPStatusError),
        ((302, {}, {"Location": "/elsewhere"}), httpx2.HTTPStatusError),
        (None, httpx2.RemoteProtocolError),
    ],
)
def test_only_a_plain_refusal_is_reported_as_not_delivered(reply, raised):
    with web_api(lambda received: reply) as hook, pytest.raises(raised):
        notify(hook.url)
    assert len(hook.received) == 1


def test_the_forecast_names_its_place_and_the_namesakes():
    with web_api(open_meteo) as api:
        found = weather(api.url, city="Portland", days=2)
    assert (found["place"], found["other_places"]) == (
        "Portland, Oregon, United States",
        ["Portland, Maine, United States"],
    )
    assert [(day["date"], day["conditions"], day["low_c"], day["high_c"]) for day in found["days"]] == [
        ("2027-01-06", "clear", 6.5, 12.0),
        ("2027-01-07", "rain", 5.0, 9.4),
    ]


def test_a_country_and_a_region_narrow_the_place():
    with web_api(open_meteo) as api:
        weather(api.url, city="Portland", country_code="US", region="maine")
    search, forecast = api.received
    assert (search.query["countryCode"], forecast.query["latitude"]) == ("US", "43.7")


def test_an_unknown_city_is_the_models_to_correct_and_an_outage_is_not():
    with web_api(open_meteo) as api, pytest.raises(SkillError, match="no place matches 'Atlantis'"):
        weather(api.url, city="Atlantis")
    with web_api(lambda received: (503, {})) as api, pytest.raises(Retry):
        weather(api.url, city="Portland")


class Bookings:
    def __init__(self):
        self.issued, self.valid, self.accepting = 0, None, True

    def __call__(self, received):
        credential = received.headers["Authorization"]
        if received.path == "/oauth/token" and credential == f"Basic {b64encode(b'id:made-up').decode()}":
            self.issued += 1
            self.valid = f"token-{self.issued}"
            return 200, {"access_token": self.valid}
        return (200, {"to": "Oslo"}) if self.accepting and credential == f"Bearer {self.valid}" else (401, {})


def test_a_token_is_kept_between_calls_and_renewed_once_on_a_401():
    code, service = load("travel", "get_booking.py"), Bookings()
    skill, lookup = code.GetBooking(), code.Lookup(reference="K7Q2ZP")
    with web_api(service) as api:
        ctx = context(BOOKINGS_URL=api.url, BOOKINGS_CLIENT_ID="id", BOOKINGS_CLIENT_SECRET="made-up")
        assert [skill.execute(ctx, lookup) for _ in range(2)] == [{"booking": {"to": "Oslo"}}] * 2
        assert service.issued == 1

        service.valid = None
        assert (skill.execute(ctx, lookup), service.issued) == ({"booking": {"to": "Oslo"}}, 2)

        service.accepting = False
        with pytest.raises(httpx2.HTTPStatusError):
            skill.execute(ctx, lookup)
        assert service.issued == 3
