import datetime as dt
import re
from typing import Any

import httpx2
from lib.upstream import send

from skillyard import Context, SkillError

FORECAST_URL = "https://api.open-meteo.com"
GEOCODING_URL = "https://geocoding-api.open-meteo.com"

MEASURES = {
    "low_c": "temperature_2m_min",
    "high_c": "temperature_2m_max",
    "precipitation_mm": "precipitation_sum",
    "precipitation_chance_percent": "precipitation_probability_max",
    "wind_kmh": "wind_speed_10m_max",
    "uv_index": "uv_index_max",
}
WMO_CODES = {
    "clear": (0, 1),
    "partly cloudy": (2,),
    "overcast": (3,),
    "fog": (45, 48),
    "drizzle": (51, 53, 55),
    "freezing rain": (56, 57, 66, 67),
    "rain": (61, 63, 80, 81),
    "heavy rain": (65, 82),
    "snow": (71, 73, 77, 85),
    "heavy snow": (75, 86),
    "thunderstorm": (95, 96, 99),
}
CONDITIONS = {code: words for words, codes in WMO_CODES.items() for code in codes}


def run(
    ctx: Context, city: str, country_code: str | None = None, region: str | None = None, days: int = 7
) -> dict[str, Any]:
    with httpx2.Client() as client:
        geocoder = ctx.secret("OPEN_METEO_GEOCODING_URL") or GEOCODING_URL
        place, *others = _places(client, geocoder, city, country_code, region)
        daily = _get(
            client,
            ctx.secret("OPEN_METEO_URL") or FORECAST_URL,
            "/v1/forecast",
            latitude=place["latitude"],
            longitude=place["longitude"],
            daily=",".join(["weather_code", *MEASURES.values()]),
            forecast_days=int(days),
            timezone="auto",
        )["daily"]
    return {
        "place": _label(place),
        "other_places": [_label(other) for other in others if other["name"] == place["name"]][:4],
        "fetched_at": dt.datetime.now(dt.UTC).isoformat(timespec="seconds"),
        "source": "Open-Meteo.com, CC BY 4.0",
        "days": [
            {"date": date, "conditions": CONDITIONS.get(daily["weather_code"][index])}
            | {ours: daily[theirs][index] for ours, theirs in MEASURES.items()}
            for index, date in enumerate(daily["time"])
        ],
    }


def _places(
    client: httpx2.Client, url: str, city: str, country_code: str | None, region: str | None
) -> list[dict[str, Any]]:
    # The geocoder matches names in the language that it is asked in, and leaves out fields that are empty.
    language = "zh" if re.search(r"[\u4e00-\u9fff]", city) else "en"
    found = _get(client, url, "/v1/search", name=city, count=50, language=language, countryCode=country_code)
    places = found.get("results", [])
    matching = [place for place in places if (region or "").casefold() in place.get("admin1", "").casefold()]
    if not matching:
        hint = "; ".join(map(_label, places[:5]))
        remedy = f"There is: {hint}." if hint else "Give the city's name alone, and check its spelling."
        raise SkillError(f"city: no place matches {city!r}{f' in {region!r}' if region else ''}. {remedy}")
    return matching


def _get(client: httpx2.Client, base: str, path: str, **query: Any) -> Any:
    given = {name: value for name, value in query.items() if value is not None}
    return send(client, "Open-Meteo", "GET", base.rstrip("/") + path, params=given).raise_for_status().json()


def _label(place: dict[str, Any]) -> str:
    return ", ".join(dict.fromkeys(place[part] for part in ("name", "admin1", "country") if place.get(part)))
