-- A run's archive, format 3. `created` and `finished` are seconds on the run's own clock, which stands still
-- while no command works on the run. A `score` is a time as a share of the baseline's on the same machine.
-- Only a candidate that is 'ok' has one.

CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);  -- Values are JSON.

-- Each GPU that the run has used, once for each set of library versions. `survey` is its calibration.
CREATE TABLE machines (number INTEGER PRIMARY KEY, identity TEXT NOT NULL UNIQUE, survey TEXT NOT NULL);

-- Every proposal. Those whose status is 'queued' are the queue.
CREATE TABLE candidates (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    parent TEXT REFERENCES candidates (id),
    origin TEXT NOT NULL,
    note TEXT NOT NULL,
    idea INTEGER NOT NULL,
    ticket TEXT UNIQUE REFERENCES tickets (id),
    repairs INTEGER NOT NULL,
    digest TEXT,
    fingerprint TEXT,
    structure TEXT,
    knobs_json TEXT NOT NULL,
    status TEXT NOT NULL,
    reason TEXT,
    time_us REAL,
    error_us REAL,
    score REAL,
    created REAL NOT NULL,
    finished REAL
);
CREATE INDEX by_status ON candidates (status, score);
CREATE INDEX by_fingerprint ON candidates (fingerprint);
CREATE INDEX by_structure ON candidates (structure, score);
CREATE INDEX variants ON candidates (structure);  -- In the order of their numbers.
CREATE INDEX by_idea ON candidates (idea, score);
CREATE INDEX to_repair ON candidates (number) WHERE repairs > 0;

-- Every job that a judge has answered. The leader is the latest promoted candidate that is still 'ok'.
CREATE TABLE evaluations (
    number INTEGER PRIMARY KEY,
    candidate TEXT NOT NULL REFERENCES candidates (id),
    mode TEXT NOT NULL,
    rival TEXT REFERENCES candidates (id),
    machine INTEGER NOT NULL REFERENCES machines,
    status TEXT NOT NULL,
    promoted INTEGER NOT NULL,
    result_json TEXT NOT NULL,
    finished REAL NOT NULL
);
CREATE INDEX by_candidate ON evaluations (candidate, mode);
CREATE INDEX confirmations ON evaluations (machine) WHERE mode = 'confirm';
CREATE INDEX promotions ON evaluations (number) WHERE promoted;

CREATE TABLE assemblies (candidate TEXT PRIMARY KEY REFERENCES candidates (id), modules_json TEXT NOT NULL);

-- Every prompt, and its reply once there is one.
CREATE TABLE tickets (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    operator TEXT NOT NULL,
    parent TEXT NOT NULL REFERENCES candidates (id),
    parent_score REAL,
    others TEXT NOT NULL,
    idea INTEGER NOT NULL,
    repairs INTEGER NOT NULL,
    created REAL NOT NULL,
    model TEXT,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost REAL,
    prompt TEXT NOT NULL,
    reply TEXT
);
CREATE INDEX by_parent ON tickets (parent);
CREATE INDEX prompts ON tickets (idea, parent_score);
CREATE INDEX edits ON tickets (idea) WHERE operator = 'edit';

-- Programs that differ only in their knobs are one structure. It has a row once one of them has a score.
CREATE TABLE structures (
    id TEXT PRIMARY KEY,
    best TEXT NOT NULL REFERENCES candidates (id),
    score REAL NOT NULL,
    cell TEXT NOT NULL,
    tried INTEGER NOT NULL,
    untried INTEGER NOT NULL,
    stale INTEGER NOT NULL
);
CREATE INDEX tunable ON structures (score) WHERE untried > 0;
CREATE INDEX untuned ON structures (tried, score) WHERE untried > 0;
CREATE INDEX by_cell ON structures (cell, score);
CREATE INDEX by_score ON structures (score);
