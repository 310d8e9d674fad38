"""A trigger in Postgres that refuses a change to a placement, or draws it out."""

import contextlib

from harness import wait_for

REFUSE = "bulkhead.refuse('STA', 'not today')"
STALL = "pg_sleep(600)"
STALLED = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


@contextlib.contextmanager
def meddling(fleet, condition, statement):
    """Runs that statement as a part of each such change."""
    fleet.database.sql(f"""
        CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM {statement}; RETURN new;
        EXCEPTION WHEN query_canceled THEN RETURN new; END $$;
        CREATE TRIGGER meddle BEFORE UPDATE ON bulkhead.placements FOR EACH ROW
        WHEN ({condition}) EXECUTE FUNCTION meddle();""")
    yield
    fleet.database.sql("DROP FUNCTION meddle CASCADE;")


@contextlib.contextmanager
def stalled(fleet):
    """Waits for a change to meet STALL, and lets it go on after the block."""
    wait_for(lambda: fleet.database.value(f"SELECT count(*) {STALLED}") == "1", "the change")
    try:
        yield
    finally:
        fleet.database.value(f"SELECT pg_cancel_backend(pid) {STALLED}")
