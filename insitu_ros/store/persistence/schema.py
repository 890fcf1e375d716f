"""Memory format 1. Any change to it needs a new format number, a migration and a test fixture."""

APPLICATION_ID = 0x494E5354  # "INST"
FORMAT_VERSION = 1
PAGE_SIZE_BYTES = 1024

# `secure_delete` zeroes a row's overflow pages, but misses the stale copies of the row's start that SQLite leaves when
# it rebalances pages. So erasable data follows a page of padding, and is in no index.
_PADDING = f"padding BLOB NOT NULL DEFAULT (zeroblob({PAGE_SIZE_BYTES}))"

CREATE_STATEMENTS = (
    f"""CREATE TABLE objects (
        id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL CHECK (kind IN ('taught', 'discovered')),
        revision INTEGER NOT NULL, content INTEGER NOT NULL, views INTEGER NOT NULL, last_seen REAL,
        bucket INTEGER NOT NULL, {_PADDING}, name TEXT NOT NULL)""",
    "CREATE INDEX objects_by_bucket ON objects (bucket)",
    "CREATE INDEX objects_by_revision ON objects (revision)",
    f"""CREATE TABLE views (
        id INTEGER PRIMARY KEY, object INTEGER NOT NULL REFERENCES objects ON DELETE CASCADE,
        negative INTEGER NOT NULL, boxed INTEGER NOT NULL, {_PADDING}, png BLOB NOT NULL, jpeg BLOB NOT NULL)""",
    "CREATE INDEX views_by_object ON views (object)",
    f"""CREATE TABLE descriptions (
        object INTEGER PRIMARY KEY REFERENCES objects ON DELETE CASCADE,
        fingerprint TEXT NOT NULL, {_PADDING}, arrays BLOB NOT NULL)""",
    f"CREATE TABLE working_memory (fingerprint TEXT NOT NULL, {_PADDING}, arrays BLOB NOT NULL)",
    "CREATE TABLE departures (revision INTEGER PRIMARY KEY, object INTEGER NOT NULL, successor INTEGER)",
    "CREATE TABLE state (revision INTEGER NOT NULL)",
    "INSERT INTO state VALUES (0)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
