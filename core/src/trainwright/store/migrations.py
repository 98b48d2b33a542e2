"""The formats of the home's database. A script that has been released is never edited."""

_FORMAT_1 = """
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE jobs (
        key TEXT PRIMARY KEY, provider TEXT NOT NULL, state TEXT NOT NULL,
        queued REAL NOT NULL, payer TEXT NOT NULL, attempt INTEGER NOT NULL DEFAULT 1,
        faults TEXT NOT NULL DEFAULT '[]', abandoned INTEGER NOT NULL DEFAULT 0,
        worker TEXT, lease REAL, progress TEXT, result TEXT, first_user TEXT
    );
    CREATE INDEX jobs_by_state ON jobs (state, provider, queued);
    CREATE TABLE bundles (job TEXT PRIMARY KEY, bundle TEXT NOT NULL);
    CREATE TABLE waiters (job TEXT NOT NULL, id TEXT NOT NULL, lease REAL NOT NULL, PRIMARY KEY (job, id));
    CREATE TABLE workers (id TEXT PRIMARY KEY, provider TEXT NOT NULL, lease REAL NOT NULL);
    CREATE TABLE baselines (key TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE episodes (id TEXT PRIMARY KEY, run TEXT, record TEXT NOT NULL);
    CREATE TABLE episode_keys (key TEXT PRIMARY KEY, episode TEXT NOT NULL);
    CREATE TABLE episode_rows (
        id TEXT PRIMARY KEY, run TEXT, step INTEGER, family TEXT NOT NULL, status TEXT NOT NULL, base_model TEXT,
        reward REAL, post REAL, uplift REAL, terms TEXT NOT NULL, row TEXT NOT NULL
    );
    CREATE INDEX episodes_by_run ON episode_rows (run);
    CREATE TABLE runs (id TEXT PRIMARY KEY, settings TEXT NOT NULL, ground TEXT NOT NULL, start TEXT);
    CREATE TABLE steps (run TEXT NOT NULL, step INTEGER NOT NULL, record TEXT NOT NULL, PRIMARY KEY (run, step));
    CREATE TABLE ledger (
        at REAL NOT NULL, kind TEXT NOT NULL, usd REAL, episode TEXT, run TEXT, step INTEGER, gpu TEXT,
        input_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL, seconds REAL NOT NULL, simulated INTEGER NOT NULL
    );
    CREATE INDEX ledger_by_episode ON ledger (episode);
    CREATE INDEX ledger_by_step ON ledger (run, step, kind, gpu, simulated, usd, seconds);
    CREATE TABLE totals (run TEXT NOT NULL, simulated INTEGER NOT NULL, usd REAL NOT NULL, UNIQUE (run, simulated));
    CREATE TABLE holds (
        name TEXT PRIMARY KEY, usd REAL NOT NULL, run TEXT, simulated INTEGER NOT NULL, lapses REAL NOT NULL
    );
    CREATE TABLE timings (
        provider TEXT NOT NULL, gpu TEXT NOT NULL, task TEXT NOT NULL, model TEXT NOT NULL, jobs INTEGER NOT NULL,
        seconds REAL NOT NULL, UNIQUE (provider, task, gpu, model)
    );
    CREATE TABLE pods (name TEXT PRIMARY KEY, provider TEXT NOT NULL, live INTEGER NOT NULL, record TEXT NOT NULL);
    CREATE INDEX live_pods ON pods (provider, live);
    CREATE TABLE pod_spans (
        pod TEXT NOT NULL, provider TEXT NOT NULL, gpu TEXT NOT NULL, state TEXT NOT NULL, began REAL NOT NULL,
        ended REAL NOT NULL, usd REAL NOT NULL, episode TEXT, simulated INTEGER NOT NULL
    );
    CREATE TABLE pod_jobs (
        provider TEXT NOT NULL, key TEXT NOT NULL, job TEXT NOT NULL, state TEXT NOT NULL, record TEXT NOT NULL,
        UNIQUE (provider, key)
    )
    """

# Format 2 separates training from evaluation. A train request names the evaluation that follows it. The jobs of
# format 1 have keys that cover both, and `scheduler/format_1.py` finds them through the table `format_1_jobs`.
_FORMAT_2 = """
    ALTER TABLE jobs ADD COLUMN then_evaluate TEXT;
    CREATE INDEX waiters_by_id ON waiters (id);
    CREATE TABLE plugin_formats (plugin TEXT PRIMARY KEY, version INTEGER NOT NULL);
    CREATE TABLE format_1_jobs (key TEXT PRIMARY KEY, seed INTEGER NOT NULL, job_toml TEXT NOT NULL);
    INSERT INTO format_1_jobs
        SELECT job, json_extract(bundle, '$.seed'), json_extract(bundle, '$.job.files."job.toml"') FROM bundles
        WHERE json_type(bundle, '$.job') = 'object' AND json_extract(bundle, '$.adapter_of') IS NULL
    """

# In format 3, bundles and recipes may refer to large files in the home (`store/files.py`). No table changes, but the
# new number keeps out older releases, which would take the references for the files' text.
_FORMAT_3 = ""

MIGRATIONS = (_FORMAT_1, _FORMAT_2, _FORMAT_3)
"""The script at index N takes a database from format N to format N + 1."""
