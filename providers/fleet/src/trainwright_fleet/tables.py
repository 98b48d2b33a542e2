"""The fleet's tables in the home's database. A script that has been released is never edited.

The core reads `pods` and `pod_spans`, so that it can show pods where the fleet is not installed.
"""

from trainwright import Home

# Format 1 of the home created these tables itself, so they may already exist.
_FORMAT_1 = """
    CREATE TABLE IF NOT EXISTS pods (
        name TEXT PRIMARY KEY, provider TEXT NOT NULL, live INTEGER NOT NULL, record TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS live_pods ON pods (provider, live);
    CREATE TABLE IF NOT EXISTS pod_spans (
        pod TEXT NOT NULL, provider TEXT NOT NULL, gpu TEXT NOT NULL, state TEXT NOT NULL, began REAL NOT NULL,
        ended REAL NOT NULL, usd REAL NOT NULL, episode TEXT, simulated INTEGER NOT NULL
    );
    CREATE TABLE IF NOT EXISTS pod_jobs (
        provider TEXT NOT NULL, key TEXT NOT NULL, job TEXT NOT NULL, state TEXT NOT NULL, record TEXT NOT NULL,
        UNIQUE (provider, key)
    )
    """


def add_tables(home: Home) -> None:
    """Create or update the fleet's tables."""
    home.database.add_tables("trainwright-fleet", [_FORMAT_1])
