"""The `score` record, which gives a score to a run that may have ended long ago."""

from turnspan._deliver.journal.layout import Record
from turnspan._model.scores import LateScore, checked_score

RECORD_TYPE = "score"


def encode(score: LateScore) -> Record:
    return {"run": score.run_id, "time": score.time, "name": score.name, "value": score.value}


def decode(record: Record) -> LateScore:
    value = checked_score("stored", record["value"])  # redaction may have put brackets in the name
    return LateScore(record["run"], str(record["name"]), value, int(record["time"]))
