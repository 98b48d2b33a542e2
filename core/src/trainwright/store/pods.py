"""Reads the home's list of rented machines.

Providers that rent machines write the tables `pods` and `pod_spans`. The tables are part of the home's format, so a
pod that costs money is shown even where its provider is not installed.
"""

from typing import Any

from trainwright.store.database import Database


def providers_with_pods(database: Database) -> dict[str, bool]:
    """Return each provider that has rented a pod for this home, and whether one of its pods may still be running."""
    rows = database.rows("SELECT provider, MAX(live) FROM pods GROUP BY provider")
    return {provider: bool(live) for provider, live in rows}


def live_pods(database: Database) -> list[dict[str, Any]]:
    """Return the pods that the home believes to be rented."""
    fields = ", ".join(f"json_extract(record, '$.{name}') AS {name}" for name in ("usd_per_hour", "since", "state"))
    gpu = "json_extract(record, '$.rung.count') || 'x ' || json_extract(record, '$.rung.gpu')"
    rows = database.rows(
        f"SELECT provider, {gpu} AS gpu, name, {fields}, simulated"
        " FROM pods LEFT JOIN holds USING (name) WHERE live ORDER BY pods.rowid"
    )
    return [{**row, "simulated": bool(row["simulated"])} for row in rows]
