import datetime as dt
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, Field

from skillyard import AsyncContext, SkillError, skill

# Every trip asks for the whole forecast, so that all trips to one city share a cached answer.
FORECAST_DAYS = 16

PACKING: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("a winter coat, hat and gloves", "low_c", lambda low: low <= 3),
    ("a warm layer", "low_c", lambda low: 3 < low <= 14),
    ("light clothes", "high_c", lambda high: high >= 25),
    (
        "a raincoat or umbrella",
        "conditions",
        lambda sky: any(w in sky for w in ("rain", "drizzle", "thunder")),
    ),
    ("boots with grip", "conditions", lambda sky: "snow" in sky or "freezing" in sky),
    ("a windproof jacket", "wind_kmh", lambda wind: wind >= 40),
    ("sunscreen", "uv_index", lambda index: index >= 3),
]


class Outlook(BaseModel):
    place: str
    other_places: list[str]
    fetched_at: dt.datetime = Field(description="It is hours ago when the weather service is down.")
    source: str
    days: list[dict[str, Any]]
    days_without_forecast: int
    pack: list[str]


@skill(
    version="1.0.1",
    effects="none",
    uses=["get_weather@^1.0"],
    owner="travel-team",
    category="travel",
    examples=["I'm in Tokyo from Monday to Thursday, do I need a coat?", "下周去北京出差要带什么衣服"],
)
async def weather_forecast_for_traveler(
    ctx: AsyncContext,
    city: Annotated[str, Field(min_length=2, max_length=100, description="The name, without its country.")],
    arrival: Annotated[dt.date, Field(description="The first day there.")],
    departure: Annotated[dt.date, Field(description="The last day there.")],
    country_code: Annotated[str | None, Field(pattern="^[A-Z]{2}$", description="As in NO or US.")] = None,
    region: Annotated[str | None, Field(max_length=100, description="The state or province.")] = None,
) -> Outlook:
    """Say what weather to expect on a trip and what to pack for it, as in "what should I pack for Oslo next
    week?". Not for trips more than 15 days away, or for a plain forecast, which get_weather gives.
    """
    if departure < arrival:
        raise SkillError(f"departure: {departure} is before the arrival on {arrival}.")
    narrowed = {
        name: value for name, value in {"country_code": country_code, "region": region}.items() if value
    }
    weather = await ctx.call("get_weather", city=city, days=FORECAST_DAYS, **narrowed)
    known = [day for day in weather["days"] if day["high_c"] is not None]
    days = [day for day in known if arrival <= dt.date.fromisoformat(day["date"]) <= departure]
    if not days:
        covered = f"runs from {known[0]['date']} to {known[-1]['date']}" if known else "is empty"
        raise SkillError(
            f"arrival: the forecast for {weather['place']} {covered}, and the trip is outside it."
        )
    return Outlook(
        **weather | {"days": days},
        days_without_forecast=(departure - arrival).days + 1 - len(days),
        pack=[
            thing
            for thing, measure, calls_for_it in PACKING
            if any(day[measure] is not None and calls_for_it(day[measure]) for day in days)
        ],
    )
