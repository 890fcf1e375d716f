"""The SQLite memory file and the export archive. It needs no model."""
