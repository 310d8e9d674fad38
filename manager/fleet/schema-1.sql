-- Version 1 of a fleet's database. A released file is never edited: a change is the next file,
-- which sets `version`, and raises `oldest` only if hosts of an earlier version would break.
--
-- Hosts call only the functions here, each with one JSON object. Every call is one transaction, so
-- a pooler may stand between. An error's code is BH and three letters of an errno (link.c).
CREATE SCHEMA bulkhead;
SET LOCAL search_path = bulkhead;

CREATE TABLE fleet (
    version int NOT NULL,
    oldest int NOT NULL,
    authority text NOT NULL,           -- its certificate's SHA-256
    serial bigint NOT NULL DEFAULT 0,  -- of the last change to the directory
    horizon bigint NOT NULL DEFAULT 0  -- deletions up to this serial are forgotten
);
CREATE SEQUENCE epochs;

CREATE TABLE hosts (
    name text PRIMARY KEY,
    entry jsonb NOT NULL,
    load jsonb NOT NULL,
    seen_at timestamptz NOT NULL
);

CREATE TABLE cells (
    name text PRIMARY KEY,
    proof text NOT NULL,  -- a digest of its key
    dedicated boolean NOT NULL,
    host text,
    epoch bigint NOT NULL DEFAULT 0,
    job text,
    tended_at timestamptz -- when its task was last heard of
);

CREATE TABLE placements (
    workspace text PRIMARY KEY,
    cell text NOT NULL REFERENCES cells,
    bound_for text REFERENCES cells,
    host text NOT NULL,               -- serves it, until its cell's host has taken it over
    epoch bigint NOT NULL DEFAULT 0,
    stamp bigint NOT NULL DEFAULT 0,  -- of its last write
    key text,                         -- its own, sealed with its cell's
    anchored boolean NOT NULL DEFAULT false, -- it has had a volume or a host mount
    volumes text NOT NULL,            -- the host that has those
    giver text,                       -- the last host that has handed over all that it had
    given_up bigint,                  -- the last epoch whose files were left on a lost host
    trouble text
);
CREATE INDEX ON placements (cell);
CREATE INDEX ON placements (host);

-- A workspace's rows, each sealed with its key.
CREATE TABLE rows (
    kind text,
    key text,
    workspace text NOT NULL REFERENCES placements,
    body text NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (kind, key)
);
CREATE INDEX ON rows (workspace);

-- What every host has a copy of. It holds no secret. NULL is a deleted entry.
CREATE TABLE directory (
    kind text,
    key text,
    entry jsonb,
    serial bigint NOT NULL,
    changed_at timestamptz NOT NULL,
    PRIMARY KEY (kind, key)
);
CREATE INDEX ON directory (serial);
CREATE INDEX ON directory (changed_at) WHERE entry IS NULL;

CREATE FUNCTION refuse(code text, message text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE USING ERRCODE = 'BH' || code, MESSAGE = message;
END $$;

CREATE FUNCTION admit(a jsonb) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    f fleet;
BEGIN
    SELECT * INTO f FROM fleet;
    IF (a->'version')::int < f.oldest THEN
        PERFORM refuse('PRO', format('it has the newer schema version %s, and this release knows '
            'only up to %s; upgrade this host', f.version, a->'version'));
    ELSIF (a->'version')::int > f.version THEN
        PERFORM refuse('PRO', format('it has schema version %s, and this release needs %s; run '
            '`bulkhead fleet init` of this release', f.version, a->'version'));
    ELSIF a->>'authority' <> f.authority THEN
        PERFORM refuse('KEY', format('the certificate of host %s is not from this fleet''s '
            'authority; use one that `bulkhead fleet init` made for this database', a->>'host'));
    END IF;
END $$;

-- Changes take turns, so serials become visible in their order.
CREATE FUNCTION enter(a jsonb) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    -- The answer is sent before the commit, so a host that is lost meanwhile would keep its turn.
    SET LOCAL tcp_user_timeout = '3s';
    SET LOCAL tcp_keepalives_idle = '1s';
    SET LOCAL tcp_keepalives_interval = '1s';
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    PERFORM FROM fleet FOR UPDATE;
    PERFORM admit(a);
END $$;

CREATE FUNCTION publish(k text, name text, value jsonb) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    n bigint;
BEGIN
    IF value IS DISTINCT FROM (SELECT entry FROM directory WHERE kind = k AND key = name) THEN
        SELECT greatest(serial, (SELECT max(serial) FROM directory)) + 1 INTO n FROM fleet;
        INSERT INTO directory VALUES (k, name, value, n, now()) ON CONFLICT (kind, key)
            DO UPDATE SET entry = value, serial = n, changed_at = now();
    END IF;
END $$;

-- Ends every change, and gives its serial.
CREATE FUNCTION conclude() RETURNS jsonb LANGUAGE sql SET search_path FROM CURRENT AS $$
    UPDATE fleet SET serial = greatest(serial, (SELECT max(serial) FROM directory))
    RETURNING jsonb_build_object('serial', serial)
$$;

CREATE FUNCTION announce(w text) RETURNS jsonb LANGUAGE sql SET search_path FROM CURRENT AS $$
    SELECT publish('placement', w, (
        SELECT jsonb_strip_nulls(to_jsonb(p) - '{workspace,stamp,key,anchored}'::text[])
        FROM placements p WHERE workspace = w));
    SELECT conclude();
$$;

-- Nomad decides that a host is lost. This only says whether to wait for its files.
CREATE FUNCTION is_heard(host text) RETURNS boolean LANGUAGE sql SET search_path FROM CURRENT AS $$
    SELECT EXISTS (SELECT FROM hosts WHERE name = host AND seen_at > now() - interval '3 s')
$$;

CREATE FUNCTION owned(host text, w text, epoch bigint) RETURNS placements
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    p placements;
BEGIN
    SELECT * INTO p FROM placements WHERE workspace = w;
    IF p.host IS DISTINCT FROM host OR p.epoch <> epoch THEN
        PERFORM refuse('STA', format('stale epoch: workspace %s is no longer with host %s at '
            'epoch %s', w, host, epoch));
    END IF;
    RETURN p;
END $$;

CREATE FUNCTION prune() RETURNS void LANGUAGE sql SET search_path FROM CURRENT AS $$
    WITH gone AS (
        DELETE FROM hosts WHERE seen_at < now() - interval '1 day'
            AND NOT EXISTS (SELECT FROM placements WHERE name IN (host, volumes))
        RETURNING name)
    SELECT publish('host', name, NULL) FROM gone;
    SELECT conclude();
    WITH gone AS (
        DELETE FROM directory WHERE entry IS NULL AND changed_at < now() - interval '30 days'
        RETURNING serial)
    UPDATE fleet SET horizon = greatest(horizon, (SELECT max(serial) FROM gone));
$$;

-- Each host, each second: says that it is there, and gets what has changed.
CREATE FUNCTION sync(a jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    me text := a->>'host';
    known bigint := (a->'serial')::bigint;
BEGIN
    PERFORM admit(a);
    IF (a->'greeting')::boolean THEN
        PERFORM enter(a);
        IF is_heard(me) AND (SELECT entry->'address' FROM hosts WHERE name = me)
                <> a->'entry'->'address' THEN
            PERFORM refuse('KEY', format('the certificate of host %s is in use at another '
                'address; give each host its own', me));
        END IF;
        INSERT INTO hosts VALUES (me, a->'entry', a->'load', now())
            ON CONFLICT (name) DO UPDATE SET entry = a->'entry', seen_at = now();
        PERFORM publish('host', me, a->'entry');
        PERFORM prune();
    ELSIF a ? 'load' THEN
        SET LOCAL synchronous_commit = off;
        UPDATE hosts SET load = a->'load', seen_at = now() WHERE name = me;
        UPDATE cells SET tended_at = now() WHERE host = me AND a->'tended' ? name;
    END IF;

    RETURN (SELECT jsonb_build_object(
        'serial', f.serial,
        'whole', whole,
        'entries', (SELECT jsonb_agg(jsonb_build_array(kind, key, entry) ORDER BY d.serial)
                    FROM directory d WHERE d.serial > CASE WHEN whole THEN 0 ELSE known END),
        'stamps', (SELECT jsonb_object_agg(workspace, stamp) FROM placements
                   WHERE host = me AND (a->'greeting')::boolean))
        FROM fleet f, LATERAL (SELECT known NOT BETWEEN f.horizon AND f.serial AS whole) w);
END $$;

-- A cell's task has started on this host.
CREATE FUNCTION hold(a jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    c cells;
BEGIN
    PERFORM enter(a);
    SELECT * INTO c FROM cells WHERE name = a->>'cell';
    IF NOT FOUND THEN
        PERFORM refuse('ENT', format('there is no cell %s; `bulkhead fleet init` adds one',
            a->>'cell'));
    ELSIF c.proof <> a->>'proof' THEN
        PERFORM refuse('KEY', format('that is not the key of cell %s; put the variable that '
            '`bulkhead fleet init` wrote for it', c.name));
    ELSIF c.job <> a->>'job' AND c.tended_at > now() - interval '10 s' THEN
        PERFORM refuse('EXI', format('two jobs claim cell %s: %s holds it on host %s, so %s '
            'cannot; stop one of them', c.name, c.job, c.host, a->>'job'));
    END IF;
    UPDATE cells SET host = a->>'host', epoch = nextval('epochs'), job = a->>'job',
        tended_at = now() WHERE name = c.name RETURNING * INTO c;
    PERFORM complain(a || jsonb_build_object('workspace', workspace, 'cell', NULL))
        FROM placements WHERE cell = c.name AND trouble IS NOT NULL;
    PERFORM publish('cell', c.name, jsonb_build_object('host', c.host, 'epoch', c.epoch));
    RETURN conclude() || jsonb_build_object('epoch', c.epoch);
END $$;

-- Gives a new workspace the cell with the fewest instances; one that joins, among its own host's.
CREATE FUNCTION place(a jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM enter(a);
    INSERT INTO placements (workspace, cell, host, volumes)
        SELECT a->>'workspace', c.name, c.host, c.host FROM cells c
        WHERE NOT dedicated AND is_heard(c.host) AND (c.host = a->>'host' OR NOT a ? 'joining')
        ORDER BY (SELECT count(*) FROM placements p LEFT JOIN rows r
                  ON r.workspace = p.workspace AND kind = 'instance' WHERE cell = c.name), c.name
        LIMIT 1
        ON CONFLICT DO NOTHING;
    IF NOT EXISTS (SELECT FROM placements WHERE workspace = a->>'workspace') THEN
        PERFORM refuse('AGA', 'no host holds a cell for a new workspace; run the job that '
            '`bulkhead fleet job` prints');
    END IF;
    RETURN announce(a->>'workspace');
END $$;

-- Takes a workspace up, and gives its rows: one that is this host's already, one whose host has
-- handed it over at `epoch`, or one whose host is lost.
CREATE FUNCTION take(a jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    me text := a->>'host';
    p placements;
BEGIN
    PERFORM enter(a);
    SELECT * INTO p FROM placements WHERE workspace = a->>'workspace';
    IF NOT FOUND OR NOT (
            (p.host = me AND p.cell = a->>'cell') OR EXISTS (
                SELECT FROM cells WHERE name = a->>'cell' AND host = me AND (name = p.cell OR
                    (name = p.bound_for AND a ? 'epoch'))))
            OR p.epoch <> coalesce((a->'epoch')::bigint, p.epoch) THEN
        PERFORM refuse('STA', format('stale epoch: workspace %s is no longer meant for host %s',
            a->>'workspace', me));
    END IF;

    IF p.volumes = me AND p.anchored AND NOT (a->'has_files')::boolean THEN
        p.volumes := me || ', on its earlier disk';
    END IF;
    IF a ? 'epoch' THEN
        p.giver := p.host;
        p.volumes := CASE WHEN p.volumes = p.host THEN me ELSE p.volumes END;
    ELSIF p.host <> me AND is_heard(p.host) THEN
        PERFORM refuse('BUS', format('host %s still serves it', p.host));
    ELSIF p.host <> me THEN
        p.giver := NULL;
        p.given_up := p.epoch;
        p.bound_for := NULL;
        p.volumes := CASE WHEN p.anchored THEN p.volumes ELSE me END;
    END IF;

    UPDATE placements SET host = me, epoch = nextval('epochs'), giver = p.giver,
        given_up = p.given_up, volumes = p.volumes, cell = a->>'cell',
        bound_for = nullif(p.bound_for, a->>'cell'),
        key = CASE WHEN cell = a->>'cell' THEN coalesce(key, a->>'key') ELSE a->>'key' END,
        trouble = CASE WHEN p.host = me THEN trouble END
        WHERE workspace = p.workspace RETURNING * INTO p;
    RETURN announce(p.workspace) || jsonb_build_object('epoch', p.epoch, 'stamp', p.stamp,
        'key', p.key, 'rows', (SELECT jsonb_agg(jsonb_build_array(kind, body) ORDER BY number)
                               FROM rows WHERE workspace = p.workspace));
END $$;

-- The owner's other changes to a placement: another of its cells, its volumes, or its end.
CREATE FUNCTION settle(a jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    p placements;
BEGIN
    PERFORM enter(a);
    p := owned(a->>'host', a->>'workspace', (a->'epoch')::bigint);
    IF a ? 'cell' THEN
        UPDATE placements SET cell = bound_for, bound_for = NULL, key = a->>'key'
            WHERE workspace = p.workspace AND bound_for = a->>'cell';
    ELSIF a ? 'volumes' THEN
        UPDATE placements SET volumes = host, trouble = NULL,
            giver = CASE WHEN a->>'volumes' = 'handed over' THEN volumes END,
            given_up = CASE WHEN a->>'volumes' = 'handed over' THEN given_up ELSE epoch END
            WHERE workspace = p.workspace AND volumes <> host;
    ELSIF NOT EXISTS (SELECT FROM rows WHERE workspace = p.workspace) THEN
        DELETE FROM placements WHERE workspace = p.workspace;
    END IF;
    RETURN announce(p.workspace);
END $$;

-- Its host has nothing of it and cannot open it, so its cell's may take it as from a lost one.
CREATE FUNCTION disclaim(a jsonb) RETURNS jsonb LANGUAGE sql SET search_path FROM CURRENT AS $$
    SELECT enter(a);
    UPDATE placements SET host = ''
        WHERE workspace = a->>'workspace' AND host = a->>'host' AND epoch = (a->'epoch')::bigint;
    SELECT announce(a->>'workspace');
$$;

CREATE FUNCTION move(a jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM enter(a);
    IF NOT EXISTS (SELECT FROM cells WHERE name = a->>'cell') THEN
        PERFORM refuse('ENT', format('there is no cell %s; `bulkhead fleet ls` lists them',
            a->>'cell'));
    END IF;
    UPDATE placements SET bound_for = nullif(a->>'cell', cell), trouble = NULL
        WHERE workspace = a->>'workspace';
    IF NOT FOUND THEN
        PERFORM refuse('ENT', format('there is no workspace %s', a->>'workspace'));
    ELSIF EXISTS (SELECT FROM placements JOIN cells c ON name = bound_for
                  WHERE workspace = a->>'workspace' AND NOT is_heard(c.host)) THEN
        PERFORM refuse('BUS', format('no host holds cell %s at the moment; see `nomad job status '
            'bulkhead`, or choose another', a->>'cell'));
    END IF;
    RETURN announce(a->>'workspace');
END $$;

-- Says why a workspace stays where it is. With `cell`, that ends a move to it.
CREATE FUNCTION complain(a jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM enter(a);
    UPDATE placements SET trouble = a->>'trouble', bound_for = nullif(bound_for, a->>'cell')
        WHERE workspace = a->>'workspace';
    RETURN announce(a->>'workspace');
END $$;

-- Stores a host's changes, deletions first. `epochs` has each workspace's. One that is stale fails
-- the call if a change to it is `required`, and is otherwise passed over.
CREATE FUNCTION write(a jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    c record;
    fresh text[];
BEGIN
    PERFORM enter(a);
    -- The stamp keeps out a write that was given up on, and arrives after the next.
    WITH stamped AS (
        UPDATE placements SET stamp = (a->'stamp')::bigint
        FROM jsonb_each(a->'epochs') e
        WHERE workspace = e.key AND host = a->>'host' AND epoch = e.value::bigint
            AND stamp < (a->'stamp')::bigint
        RETURNING workspace)
    SELECT coalesce(array_agg(workspace), '{}') INTO fresh FROM stamped;

    FOR c IN SELECT * FROM ROWS FROM (jsonb_to_recordset(a->'changes') AS (kind text, key text,
            workspace text, body text, entry jsonb, required boolean)) WITH ORDINALITY
            ORDER BY body IS NOT NULL, ordinality LOOP
        IF c.workspace IS NULL THEN
            -- A host that has not heard of a revocation must not undo it.
            CONTINUE WHEN c.kind = 'token' AND EXISTS (
                SELECT FROM directory WHERE kind = c.kind AND key = c.key AND entry IS NULL);
        ELSIF c.workspace <> ALL (fresh) THEN
            CONTINUE WHEN NOT c.required;
            PERFORM refuse('STA', format('stale epoch: workspace %s is no longer with host %s; '
                'try again', c.workspace, a->>'host'));
        ELSIF c.body IS NULL THEN
            DELETE FROM rows WHERE kind = c.kind AND key = c.key AND workspace = c.workspace;
            CONTINUE WHEN NOT FOUND;
            UPDATE placements SET anchored = false, volumes = host
                WHERE c.kind = 'workspace' AND workspace = c.workspace;
            IF FOUND THEN
                PERFORM announce(c.workspace);
            END IF;
        ELSE
            INSERT INTO rows VALUES (c.kind, c.key, c.workspace, c.body) ON CONFLICT (kind, key)
                DO UPDATE SET body = c.body WHERE rows.workspace = c.workspace;
            CONTINUE WHEN NOT FOUND AND NOT c.required;
            IF NOT FOUND THEN
                PERFORM refuse('EXI', format('the fleet has another %s with the id %s', c.kind,
                    c.key));
            END IF;
            UPDATE placements SET anchored = true
                WHERE workspace = c.workspace AND NOT anchored AND c.entry ? 'anchored';
        END IF;
        PERFORM publish(c.kind, c.key, c.entry);
    END LOOP;
    RETURN conclude();
END $$;

CREATE FUNCTION status(a jsonb) RETURNS jsonb LANGUAGE sql SET search_path FROM CURRENT AS $$
    SELECT admit(a);
    WITH w AS (
        SELECT p.*, c.host AS holder, (SELECT count(*) FROM rows r
                                       WHERE r.workspace = p.workspace AND kind = 'instance') AS n
        FROM placements p JOIN cells c ON c.name = p.cell)
    SELECT jsonb_strip_nulls(jsonb_build_object(
        'hosts', (SELECT coalesce(jsonb_agg(entry || load || jsonb_build_object(
            'name', name,
            'state', CASE WHEN is_heard(name) THEN 'up' ELSE 'silent' END,
            'last_seen', floor(extract(epoch FROM seen_at)),
            'cells', (SELECT count(*) FROM cells WHERE host = h.name),
            'workspaces', (SELECT count(*) FROM w WHERE h.name IN (host, volumes)),
            'instances', (SELECT coalesce(sum(n), 0) FROM w WHERE host = h.name)
        ) ORDER BY name), '[]') FROM hosts h),
        'cells', (SELECT coalesce(jsonb_agg(jsonb_build_object(
            'name', name, 'host', host, 'epoch', epoch, 'job', job, 'dedicated', dedicated,
            'state', CASE WHEN tended_at > now() - interval '5 s' THEN 'held' ELSE 'no task' END,
            'workspaces', (SELECT count(*) FROM w WHERE cell = name),
            'instances', (SELECT coalesce(sum(n), 0) FROM w WHERE cell = name)
        ) ORDER BY name), '[]') FROM cells),
        'workspaces', (SELECT coalesce(jsonb_agg(jsonb_build_object(
            'id', workspace, 'cell', cell, 'host', host, 'epoch', epoch, 'instances', n,
            'bound_for', bound_for, 'volumes_host', nullif(volumes, host), 'trouble', trouble,
            'waits', CASE
                WHEN bound_for IS NOT NULL THEN 'to move to cell ' || bound_for
                WHEN host <> holder THEN 'to move to host ' || holder
                WHEN volumes <> host THEN 'for its volumes on host ' || volumes END
        ) ORDER BY workspace), '[]') FROM w)));
$$;

-- For `bulkhead fleet init`.
CREATE FUNCTION add_cell(a jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM enter(a);
    INSERT INTO cells (name, proof, dedicated)
        VALUES (a->>'cell', a->>'proof', (a->'dedicated')::boolean) ON CONFLICT DO NOTHING;
    IF (SELECT proof FROM cells WHERE name = a->>'cell') <> a->>'proof' THEN
        PERFORM refuse('EXI', format('cell %1$s exists, with another key; put its file back, from '
            '`nomad var get -out=json nomad/jobs/bulkhead/%1$s`, or choose another name',
            a->>'cell'));
    ELSIF (SELECT NOT dedicated FROM cells WHERE name = a->>'cell')
            AND (a->'dedicated')::boolean THEN
        PERFORM refuse('EXI', format('%s is a shared cell; choose another name', a->>'cell'));
    END IF;
    RETURN conclude();
END $$;

INSERT INTO fleet VALUES (1, 1, current_setting('bulkhead.authority'));
