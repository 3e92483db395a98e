-- A silence may be for one agent alone.
ALTER TABLE silence_log ADD COLUMN IF NOT EXISTS agent_id String;
