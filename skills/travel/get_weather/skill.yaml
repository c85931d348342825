name: get_weather
version: 1.0.1
description: >
  Get a city's daily weather forecast from Open-Meteo, for today and up to 15 days more, as in "will it rain
  in Oslo tomorrow?". The result names the place that was found and others of that name, so check that it is the
  one meant. Not for past weather, or for advice on what to pack.
examples:
  - how warm is it in Lisbon this week
  - 上海明天天气怎么样
owner: travel-team
category: travel
effects: none
cache: {fresh_seconds: 600, stale_seconds: 21600}
rate_limit: {calls: 4, per_seconds: 1}
sla: {p95_seconds: 2, success_rate: 0.995, alert_after_seconds: 7200}
input_schema:
  type: object
  properties:
    city: {type: string, minLength: 2, maxLength: 100, description: "The name alone, without its country."}
    country_code: {type: string, pattern: "^[A-Z]{2}$", description: "ISO 3166-1, as in NO or US."}
    region: {type: string, minLength: 1, maxLength: 100, description: "The state or province, as in Maine."}
    days: {type: integer, minimum: 1, maximum: 16, default: 7, description: "How many days, from today."}
  required: [city]
output_schema:
  type: object
  properties:
    place: {type: string}
    other_places: {type: array, items: {type: string}}
    fetched_at: {type: string, format: date-time}
    source: {type: string}
    days:
      type: array
      items:
        type: object
        properties:
          date: {type: string, format: date}
          conditions: {type: [string, "null"]}
          low_c: {type: [number, "null"]}
          high_c: {type: [number, "null"]}
          precipitation_mm: {type: [number, "null"]}
          precipitation_chance_percent: {type: [number, "null"]}
          wind_kmh: {type: [number, "null"]}
          uv_index: {type: [number, "null"]}
  required: [place, other_places, fetched_at, source, days]
execute:
  runtime: python
  entry: run.py
  timeout_seconds: 20
  optional_secrets: [OPEN_METEO_URL, OPEN_METEO_GEOCODING_URL]
