"""How long finished jobs took on each kind of GPU. Estimates and the choice of a GPU use these figures."""

from trainwright.store.database import Database


class Timings:
    """The total time and number of finished jobs, by provider, GPU, task and base model."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, provider: str, gpu: str, task: str, model: str, seconds: float) -> None:
        """Record one finished job."""
        self._db.execute(
            "INSERT INTO timings VALUES (?, ?, ?, ?, 1, ?)"
            " ON CONFLICT DO UPDATE SET jobs = jobs + 1, seconds = seconds + excluded.seconds",
            *(provider, gpu, task, model, seconds),
        )

    def mean_seconds(self, provider: str, task: str) -> dict[str, float]:
        """Return the mean length of a task's jobs on each GPU, with every base model counting equally."""
        sql = "SELECT gpu, AVG(seconds / jobs) FROM timings WHERE provider = ? AND task = ? GROUP BY gpu"
        return {row[0]: row[1] for row in self._db.rows(sql, provider, task)}
